# shellcheck shell=bash
# Sourced by run.sh and lint.sh: installs what both need, and configures the folder build/.
source deploy/packages.sh
source deploy/cuda.sh

cpu_command="YOKE_CUDA=OFF $0"
cmake_options=(-DYOKE_TESTS=ON -DYOKE_WERROR=ON)
if [[ ${YOKE_CUDA:-} != OFF ]] && driver_shows_card; then
  prepare_cuda
elif [[ ${YOKE_CUDA:-} != OFF ]] && (($(cuda_release "$(find_nvcc)") >= 1200)); then
  use_toolkit "$(find_nvcc)" # With no card, the kernels are still compiled.
else
  cmake_options+=(-DYOKE_CUDA=OFF)
fi

install_build_packages
install_packages ccache dpkg-dev file git libbenchmark-dev libgmock-dev libgtest-dev openssl
# Ubuntu's Chromium is a snap, so there the page's tests run only if it is installed already.
if grep -qs '^ID=debian' /etc/os-release; then install_packages chromium; fi
install_python_packages .venv --requirement tests/requirements.txt
cmake --preset default "${cmake_options[@]}"
