#!/usr/bin/env bash
# Makes build/yoke_VERSION_amd64.deb of what deploy/quickstart.sh has built. The package suits this
# release of the distribution, and the kinds of GPU that the build is for.
set -euo pipefail
cd "$(dirname "$0")/.."
source deploy/packages.sh

[[ -f build/CPackConfig.cmake ]] || fail "run deploy/quickstart.sh first"
install_packages dpkg-dev file
build build --target yoke
(cd build && cpack)
