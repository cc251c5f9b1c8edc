#!/usr/bin/env bash
# Compiles the kernels for Blackwell, and fails if one calls into the driver: its first launch would
# take gigabytes of VRAM, which the plan has given away by then. It needs no card.
#   tests/cubins.sh [FILE.cu...]   without files, all of them, which takes some minutes on one core
#   NVCC=...                       the compiler
#   TARGETS='...'                  [sm_100 sm_120]
set -euo pipefail
cd "$(dirname "$0")/.."
source deploy/packages.sh
source deploy/cuda.sh

nvcc=${NVCC:-$(find_nvcc)}
if (($(cuda_release "$nvcc") < 1208)); then
  echo "Skipped the kernels for Blackwell, which need CUDA 12.8."
  exit
fi
(($# > 0)) || set -- kernels/cuda/*.cu kernels/cuda/*/*.cu
cubins=$(mktemp -d)
trap 'rm -r "$cubins"' EXIT

for target in ${TARGETS:-sm_100 sm_120}; do
  for source in "$@"; do
    printf '%s\0' "-arch=$target" "$source" -o "$cubins/$(basename "$source" .cu).$target"
  done
done | xargs -0 -n4 -P "$(nproc)" "$nvcc" -cubin -std=c++20 --expt-relaxed-constexpr -DNDEBUG -I.
! (cd "$cubins" && grep -ao '__cuda_syscall_[a-z_0-9]*' ./* /dev/null | sort -u | grep .) ||
  fail "these kernels call into the driver"
echo "$(find "$cubins" -type f | wc -l) cubins need no help from the driver."
