#!/usr/bin/env bash
# Boots a QEMU guest with two NUMA nodes, and checks where CPU ranks put their threads and pages.
# It takes several minutes, and needs Debian and the programs that tests/run.sh has built in build/
# (or in BUILD).
#   tests/numa.sh [BUILD]
set -euo pipefail
cd "$(dirname "$0")/.."
source deploy/packages.sh
source tests/guest.sh

YOKE_BUILD=${1:-build} .venv/bin/pytest -q tests/numa
