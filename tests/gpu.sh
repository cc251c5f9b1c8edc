#!/usr/bin/env bash
# Runs the tests that need an NVIDIA card, and then the kernels' under compute-sanitizer.
#   tests/gpu.sh [BUILD]   BUILD is a folder with the programs built already; without it, this
#                          installs what it needs and builds into build/
#   PYTHON=...             a Python with numpy, pytest and requests, for a given BUILD
#   SANITIZERS='...'       compute-sanitizer's tools [memcheck racecheck synccheck]
set -euo pipefail
cd "$(dirname "$0")/.."
source deploy/packages.sh

nvidia-smi -L >/dev/null || fail "no NVIDIA card answers nvidia-smi"
build=${1:-build}
if (($# == 0)); then
  YOKE_CUDA=ON source tests/setup.sh
  build
  PYTHON=.venv/bin/python
fi
reports=$(mktemp -d)
trap 'rm -r "$reports"' EXIT

# run_cuda_cases COMMAND... also fails if a case is skipped, since there is a card.
run_cuda_cases() {
  "$@" --gtest_filter='*Cuda*' --gtest_brief=1 --gtest_output="xml:$reports/last.xml"
  ! grep -q 'result="skipped"' "$reports/last.xml" || fail "CUDA cannot use the card"
  grep -q 'result="completed"' "$reports/last.xml" || fail "this build has no CUDA back end"
}

run_cuda_cases "$build/tests/bin/kernels_test"
run_cuda_cases "$build/tests/bin/worker_test"
YOKE_BIN=$build/bin "${PYTHON:-python3}" -m pytest -q -ra tests/e2e -m gpu

for tool in ${SANITIZERS-memcheck racecheck synccheck}; do
  command -v compute-sanitizer >/dev/null || fail "compute-sanitizer is not on the PATH"
  for program in kernels_test worker_test; do
    echo "== $program under $tool"
    run_cuda_cases compute-sanitizer --tool "$tool" --error-exitcode 1 \
      --report-api-errors no "$build/tests/bin/$program"
  done
done
