#!/usr/bin/env bash
# build_package.sh ARCHITECTURES|none makes the Debian package where no card can be asked.
set -euo pipefail
cd "$(dirname "$0")/../.."
source deploy/packages.sh
source deploy/cuda.sh

cmake_options=(-DYOKE_TESTS=OFF -DYOKE_CUDA=OFF)
install_build_packages
if [[ $1 != none ]]; then
  install_toolkit
  use_toolkit "$nvcc"
  cmake_options+=("-DCMAKE_CUDA_ARCHITECTURES=$1")
fi
cmake --preset default "${cmake_options[@]}"
deploy/package.sh
