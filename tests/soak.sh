#!/usr/bin/env bash
# The long forms of two tests that tests/run.sh runs briefly, on the programs that it has built:
# 100 killed or frozen workers in each of five set-ups, and 10,000 mixed requests.
# Then the tokenizer's time on 10 MB.
set -euo pipefail
cd "$(dirname "$0")/.."
YOKE_FAULTS=100 YOKE_SOAK_REQUESTS=10000 .venv/bin/pytest -q -s \
  tests/e2e/test_recovery.py::test_random_faults_change_no_token tests/e2e/test_soak.py "$@"
YOKE_TIMINGS=1 .venv/bin/pytest -q -s -p no:cacheprovider tests/coordinator -k time_is_linear
