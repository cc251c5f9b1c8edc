# shellcheck shell=bash
# The Debian 12 and Ubuntu 24.04 packages that Yoke needs, for the other scripts to source.

fail() {
  printf 'error: %s\n' "$*" >&2
  exit 1
}

# Does nothing, and so needs no privileges, if all the packages are there.
install_packages() {
  command -v apt-get >/dev/null ||
    fail "this needs Debian or Ubuntu; elsewhere, install the equivalents of: $*"
  local package missing=() apt=(env DEBIAN_FRONTEND=noninteractive apt-get -q)
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
      missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  if ((EUID != 0)); then
    command -v sudo >/dev/null || fail "as root, run: apt-get install ${missing[*]}"
    apt=(sudo "${apt[@]}")
  fi
  # One dead third-party source fails the update, but need not stop the installation.
  "${apt[@]}" update || true
  "${apt[@]}" install -y --no-install-recommends "${missing[@]}"
}

install_build_packages() {
  local boost=libboost-dev
  # Debian 12's default Boost is 1.74.
  if grep -qs '^VERSION_CODENAME=bookworm' /etc/os-release; then boost=libboost1.81-dev; fi
  install_packages ca-certificates cmake g++ ninja-build pkgconf python3-venv \
    "$boost" libabsl-dev libcli11-dev libcurl4-openssl-dev libexif-dev libgloo-dev libgrpc++-dev \
    libhwloc-dev libhwy-dev libjpeg-dev libnuma-dev libpcre2-dev libprotobuf-dev libspng-dev libssl-dev \
    libsystemd-dev libutf8proc-dev libxxhash-dev nlohmann-json3-dev prometheus-cpp-dev \
    protobuf-compiler protobuf-compiler-grpc
}

# install_python_packages FOLDER ARGUMENT... runs `pip install` in a virtual environment there.
install_python_packages() {
  local folder=$1
  shift
  install_packages python3-venv
  [[ -x $folder/bin/pip ]] || /usr/bin/python3 -m venv "$folder"
  "$folder/bin/pip" install --quiet --disable-pip-version-check "$@"
}

# build [FOLDER [OPTION...]] builds that folder, or build/, with no more compilers at once than memory has room for.
# shellcheck disable=SC2120
build() {
  local jobs
  jobs=$(awk -v cores="$(nproc)" '/^MemAvailable/ {
    fit = int($2 / 1500000); print (fit < 1 ? 1 : fit < cores ? fit : cores) }' /proc/meminfo)
  cmake --build "${1:-build}" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$jobs}" "${@:2}"
}
