#!/usr/bin/env bash
# Has lm-eval score a small task through Yoke and through Transformers, which must agree. It needs
# the programs in build/bin (or in YOKE_BIN), and installs PyTorch, so it is no part of run.sh.
set -euo pipefail
cd "$(dirname "$0")/.."
source deploy/packages.sh

install_python_packages .cache/evaluation 'lm-eval[api,hf]' pytest
.cache/evaluation/bin/pytest -q -s tests/e2e/test_lm_eval.py
