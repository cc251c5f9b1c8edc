#!/usr/bin/env bash
# Runs the tests of several hosts in network namespaces, on the programs that tests/run.sh has built:
# more splits, 50 kills, freezes and partitions in each of two set-ups, and decoding over a link of
# 1 Gbit/s, which wants an idle machine. It needs root. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
source deploy/packages.sh

install_packages iproute2
YOKE_NAMESPACES=1 YOKE_FAULTS=${YOKE_FAULTS:-50} \
  unshare --net sh -c 'ip link set lo up && exec "$@"' - \
  .venv/bin/pytest -q -s -m 'not gpu' tests/e2e/test_hosts*.py "$@"
