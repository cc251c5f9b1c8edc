#!/usr/bin/env bash
# Installs what the tests need, builds into build/, and runs them all.
#   YOKE_CUDA=OFF          leaves out the CUDA back end, even if there is a toolkit
#   YOKE_PUBLIC_CASES=DIR  also checks the ggml-vocab-* cases and the templates/ in DIR
set -euo pipefail
cd "$(dirname "$0")/.."
source tests/setup.sh

build
driver_shows_card || export CTEST_PARALLEL_LEVEL=2 # GPU tests need the card to themselves.
ctest --test-dir build --output-on-failure --no-tests=error
.venv/bin/pytest -q -ra -p no:cacheprovider tests/coordinator tests/deploy tests/fuzz
.venv/bin/pytest -q tests/e2e
