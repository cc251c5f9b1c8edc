#!/usr/bin/env bash
# Clones the last commit from a git URL, runs the quick start there, installs it, deletes the clone,
# and has the installed program answer. It builds from nothing, so it takes many minutes.
set -euo pipefail
cd "$(dirname "$0")/.."
checkout=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

git clone --quiet "file://$checkout" clone
clone/deploy/quickstart.sh "$@"
cmake --install clone/build --prefix "$scratch/prefix"
rm -rf clone
prefix/bin/yoke run HuggingFaceTB/SmolLM2-135M-Instruct ${1:+--devices cpu} \
  --prompt "What is the capital of France?" | grep Paris
