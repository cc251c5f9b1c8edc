#!/usr/bin/env bash
# fetch_xgrammar.sh VERSION SHA256 FOLDER downloads XGrammar's source archive from PyPI.
set -euo pipefail
# shellcheck source=deploy/packages.sh
source "$(dirname "$0")/packages.sh"

tools=$(mktemp -d)
trap 'rm -r "$tools"' EXIT
# pip reads an archive's metadata through its build tools, even just to download it.
install_python_packages "$tools" scikit-build-core setuptools_scm
"$tools/bin/pip" download --quiet --disable-pip-version-check --no-deps --no-binary xgrammar \
  --no-build-isolation --dest "$3" --requirement <(echo "xgrammar==$1 --hash=sha256:$2")
