#!/usr/bin/env bash
# On Debian 12 or Ubuntu 24.04: installs the packages, builds Yoke, and has a small model answer.
set -euo pipefail
cd "$(dirname "$0")/.."
source deploy/packages.sh
source deploy/cuda.sh

[[ $# == 0 || $* == --cpu ]] || fail "usage: deploy/quickstart.sh [--cpu]"
cpu_command='deploy/quickstart.sh --cpu'
model=HuggingFaceTB/SmolLM2-135M-Instruct
cmake_options=(-DYOKE_TESTS=OFF -DYOKE_WERROR=OFF)
run_options=()

if [[ $# == 0 ]] && has_nvidia_card; then
  prepare_cuda
else
  [[ $# != 0 ]] || echo "There is no NVIDIA card here, so Yoke will run on the CPU."
  cmake_options+=(-DYOKE_CUDA=OFF)
  run_options+=(--devices cpu --ranks "$(($(nproc) > 1 ? 2 : 1))")
fi

install_build_packages
cmake --preset default "${cmake_options[@]}"
build
build/bin/yoke run "$model" "${run_options[@]}" --prompt "What is the capital of France?"
echo "To serve it: build/bin/yoke serve $model ${run_options[*]}"
