# shellcheck shell=bash
# Sourced after deploy/packages.sh: installs what a QEMU guest needs, and sets YOKE_GUEST_KERNEL.
install_packages busybox-static e2fsprogs numactl qemu-system-x86
install_python_packages .venv --requirement tests/requirements.txt
if ! compgen -G '.cache/guest/boot/vmlinuz-*' >/dev/null; then
  package=$(apt-cache depends linux-image-cloud-amd64 | awk '/Depends/ { print $2 }')
  [[ -n $package ]] || fail "apt knows no linux-image-cloud-amd64; run apt-get update on Debian"
  mkdir -p .cache/guest
  (cd .cache/guest && apt-get -q download "$package" && dpkg -x ./*.deb .)
fi
kernels=(.cache/guest/boot/vmlinuz-*)
export YOKE_GUEST_KERNEL=${kernels[0]}
