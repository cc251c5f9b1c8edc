#!/usr/bin/env bash
# Boots a QEMU guest with two NUMA nodes, and checks where CPU ranks put their threads and pages.
# It takes several minutes, and needs Debian and the programs that tests/run.sh has built in build/
# (or in BUILD).
#   tests/numa.sh [BUILD]
set -euo pipefail
cd "$(dirname "$0")/.."
source deploy/packages.sh

install_packages busybox-static e2fsprogs numactl qemu-system-x86
install_python_packages .venv --requirement tests/requirements.txt
if ! compgen -G '.cache/guest/boot/vmlinuz-*' >/dev/null; then
  package=$(apt-cache depends linux-image-cloud-amd64 | awk '/Depends/ { print $2 }')
  [[ -n $package ]] || fail "apt knows no linux-image-cloud-amd64; run apt-get update on Debian"
  mkdir -p .cache/guest
  (cd .cache/guest && apt-get -q download "$package" && dpkg -x ./*.deb .)
fi
kernels=(.cache/guest/boot/vmlinuz-*)
YOKE_BUILD=${1:-build} YOKE_GUEST_KERNEL=${kernels[0]} .venv/bin/pytest -q tests/numa
