#!/usr/bin/env bash
# Runs the coordinator's GoogleTest suites under ThreadSanitizer, and then the end-to-end tests with
# the most threads in play. It builds into build-tsan/, after tests/run.sh has installed the packages.
# It takes about 45 minutes on two cores, a third of that in plan_test.
#   tests/tsan.sh [SUITE...]   only those suites, such as engine_test, and no end-to-end test
set -euo pipefail
cd "$(dirname "$0")/.."
source deploy/packages.sh

suites=()
for list in tests/coordinator/*/CMakeLists.txt; do
  mapfile -t -O "${#suites[@]}" suites < <(sed -n 's/^yoke_test(\([a-z_]*\).*/\1/p' "$list")
done
(($# == 0)) || suites=("$@")
cmake --preset tsan >/dev/null
build build-tsan --target yoke "${suites[@]}"

# gRPC is not instrumented, so its own synchronisation cannot be seen. A report from any process,
# even a worker that is killed later, lands in a file.
reports=$(mktemp -d)
trap 'rm -r "$reports"' EXIT
export TSAN_OPTIONS="ignore_noninstrumented_modules=1 log_path=$reports/report"
# ThreadSanitizer cannot cope with as much address randomisation as newer kernels have.
run() { setarch --addr-no-randomize "$@" || failed=1; }
failed=0
for suite in "${suites[@]}"; do
  # hwloc crashes on some damaged XML, in a child process that is there for that.
  [[ $suite == topology_test ]] && reports_crashes=0 || reports_crashes=1
  TSAN_OPTIONS+=" handle_segv=$reports_crashes" run "build-tsan/tests/bin/$suite" --gtest_brief=1
done
(($# > 0)) || YOKE_BIN=build-tsan/bin run .venv/bin/pytest -q tests/e2e/test_{access,grpc,metrics,systemd}.py \
  tests/e2e/test_recovery.py::test_{health_says_recovering_and_new_requests_wait,random_faults_change_no_token\[qwen3moe-tensor\]}
if compgen -G "$reports/*" >/dev/null; then cat "$reports"/* && failed=1; fi
((failed == 0)) || fail "a test failed, or ThreadSanitizer made a report"
