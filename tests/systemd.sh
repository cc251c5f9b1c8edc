#!/usr/bin/env bash
# Makes the Debian package of build/, and installs and tries it in a QEMU guest that runs systemd.
# It takes several minutes, and needs root on Debian.
set -euo pipefail
cd "$(dirname "$0")/.."
source deploy/packages.sh
source tests/guest.sh

((EUID == 0)) || fail "this needs root, to own the guest's files"
install_packages mmdebstrap
deploy/package.sh
.venv/bin/pytest -q tests/systemd "$@"
