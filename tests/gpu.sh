#!/usr/bin/env bash
# Runs the tests that need an NVIDIA card, and then the kernels' under compute-sanitizer.
#   tests/gpu.sh [BUILD]   BUILD is a folder with the programs built already; without it, this
#                          installs what it needs and builds into build/
#   PYTHON=...             a Python with numpy, pytest and requests, for a given BUILD
#   YOKE_CUTS=...          a folder that tests/e2e/trained_cuts.py has filled; without it, the
#                          tests download 3 GB of trained weights and cut them
#   YOKE_PEER=...          a llama-server to compare long prompts with
#   SANITIZERS='...'       compute-sanitizer's tools, such as synccheck or racecheck, which takes
#                          many minutes [memcheck]
set -euo pipefail
cd "$(dirname "$0")/.."
source deploy/packages.sh

nvidia-smi -L >/dev/null || fail "no NVIDIA card answers nvidia-smi"
build=${1:-build}
if (($# == 0)); then
  YOKE_CUDA=ON source tests/setup.sh
  build
  PYTHON=.venv/bin/python
  NVCC=$(sed -n 's/^NVCC:[A-Z]*=//p' build/CMakeCache.txt) tests/cubins.sh
fi
# A shard takes up to 3 GiB of VRAM.
free_mib=$(nvidia-smi --id=0 --query-gpu=memory.free --format=csv,noheader,nounits)
shards=$((free_mib / 3072 < $(nproc) ? free_mib / 3072 : $(nproc)))
shards=$((shards < 1 ? 1 : shards))
reports=$(mktemp -d)
trap 'rm -r "$reports"' EXIT

# run_cuda_cases COMMAND... runs a shard on each core, since most of a case's time goes to
# computing what it expects. A skipped case is a failure, since there is a card.
run_cuda_cases() {
  local shard pids=() failed=0
  echo "== $* ($SECONDS s)"
  for ((shard = 0; shard < shards; ++shard)); do
    GTEST_TOTAL_SHARDS=$shards GTEST_SHARD_INDEX=$shard "$@" --gtest_filter="${filter:-*Cuda*}" \
      --gtest_brief=1 --gtest_output="xml:$reports/$shard.xml" >"$reports/$shard.log" 2>&1 &
    pids+=($!)
  done
  for shard in "${!pids[@]}"; do
    wait "${pids[shard]}" || { cat "$reports/$shard.log" && failed=1; }
  done
  ((failed == 0)) || fail "a case failed"
  ! grep -q 'result="skipped"' "$reports"/*.xml || fail "CUDA cannot use the card"
  grep -q 'result="completed"' "$reports"/*.xml || fail "this build has no CUDA back end"
  echo "$(cat "$reports"/*.xml | grep -c 'result="completed"') passed"
}

run_cuda_cases "$build/tests/bin/kernels_test"
run_cuda_cases "$build/tests/bin/worker_test"
filter='*DirectLinkTest*' shards=1 run_cuda_cases "$build/tests/bin/worker_test"
YOKE_BIN=$build/bin "${PYTHON:-python3}" -m pytest -q -ra tests/e2e -m gpu

for tool in ${SANITIZERS-memcheck}; do
  command -v compute-sanitizer >/dev/null || fail "compute-sanitizer is not on the PATH"
  sanitizer=(compute-sanitizer --tool "$tool" --error-exitcode 1 --report-api-errors no)
  run_cuda_cases "${sanitizer[@]}" "$build/tests/bin/kernels_test"
  run_cuda_cases "${sanitizer[@]}" "$build/tests/bin/worker_test"
done
echo "All GPU tests passed in $SECONDS s."
