#!/usr/bin/env bash
# The long forms of four tests that tests/run.sh runs briefly, on the programs that it has built:
# 100 killed or frozen workers in each of seven set-ups, 10,000 mixed requests, 100 swaps, and
# 200 SIGKILLs while conversations are being written.
# Then the tokenizer's time on 10 MB.
set -euo pipefail
cd "$(dirname "$0")/.."
YOKE_FAULTS=100 YOKE_SOAK_REQUESTS=10000 .venv/bin/pytest -q -s \
  tests/e2e/test_recovery.py::test_random_faults_change_no_token tests/e2e/test_soak.py "$@"
YOKE_SWAPS=100 .venv/bin/pytest -q -s tests/e2e/test_swapping.py -k under_four_clients
YOKE_KILLS=200 .venv/bin/pytest -q -s tests/e2e/test_conversation_disk.py -k kills_during_writes
YOKE_TIMINGS=1 .venv/bin/pytest -q -s -p no:cacheprovider tests/coordinator -k time_is_linear
