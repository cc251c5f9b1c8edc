#!/usr/bin/env bash
# Runs every linter, the quick ones first, and fails if any of them does.
set -euo pipefail
cd "$(dirname "$0")/.."
source tests/setup.sh
install_packages clang-format-19 clang-tidy-19 shellcheck

# on_files 'PATTERN...' COMMAND... runs the command on the files that Git does not ignore.
on_files() {
  local patterns
  read -ra patterns <<<"$1"
  shift
  git ls-files -z --cached --others --exclude-standard -- "${patterns[@]}" | xargs -0 -r "$@"
}

# forbid_includes FOLDER 'A|B' fails if the folder includes a header of A or B.
forbid_includes() {
  if grep -rnE "^\s*#\s*include\s*[\"<](\.\./|($2)/)" "$1"; then
    echo "$1/ may not include from $2" >&2
    return 1
  fi
}

failed=()
check() {
  echo "== $*"
  "$@" || failed+=("$*")
}

check on_files '*.h *.cc *.cu *.cuh' clang-format-19 --dry-run --Werror
check on_files '*.py' .venv/bin/ruff format --quiet --diff
check on_files '*.py' .venv/bin/ruff check --quiet
check on_files '*.py :!tests/coordinator :!tests/deploy :!tests/e2e :!tests/numa :!tests/platforms :!tests/systemd' .venv/bin/mypy
check on_files '*.sh *.sbatch .ci/run deploy/debian' shellcheck --external-sources
check forbid_includes common 'kernels|worker|coordinator|tests'
check forbid_includes kernels 'proto|worker|coordinator|tests'
check forbid_includes worker 'coordinator|tests'
check forbid_includes coordinator 'kernels|worker|tests'
build # clang-tidy needs the generated headers.
check on_files '*.cc' .venv/bin/python tests/tidy.py build

((${#failed[@]} == 0)) || fail "these checks failed:$(printf '\n  %s' "${failed[@]}")"
