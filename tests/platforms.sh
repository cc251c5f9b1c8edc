#!/usr/bin/env bash
# Tries the Slurm script, the container image and the Kubernetes manifests, with build/'s programs.
# Slurm's test needs root, and Kubernetes' needs kube-apiserver, kubectl and etcd on PATH. The image
# is built from source, which is slow.
set -euo pipefail
cd "$(dirname "$0")/.."
source deploy/packages.sh

install_packages iproute2 munge openssl podman runc slurm-client slurmctld slurmd uidmap
install_python_packages .venv --requirement tests/requirements.txt
.venv/bin/pytest -q tests/platforms
# Slurm's nodes get a network of their own.
if ((EUID == 0)); then
  YOKE_NAMESPACES=1 unshare --net .venv/bin/pytest -q tests/platforms/test_slurm.py
fi
