#!/usr/bin/env bash
# Runs libFuzzer on the parsers, under ASan and UBSan. It builds into build-fuzz/, and keeps its
# inputs and logs in build-fuzz/corpus/. An input that breaks a parser belongs in tests/data/fuzz/.
# hwloc reads XML in a child process, so its own crashes leave files there but fail nothing.
#   tests/fuzz.sh [TARGET...]   gguf, safetensors, template, tokenizer, tool_call, schema, topology,
#                               image
#   FUZZ_SECONDS=N              for each target [600]
#   FUZZ_JOBS=N                 targets at once [one for each core]
set -euo pipefail
cd "$(dirname "$0")/.."
source deploy/packages.sh

install_build_packages
install_packages clang-19 libclang-rt-19-dev llvm-19 libbenchmark-dev libgmock-dev libgtest-dev python3
cmake --preset fuzz >/dev/null
build build-fuzz --target fuzzers
python3 tests/fuzz/seeds.py build-fuzz/corpus
(($# > 0)) || set -- gguf safetensors template tokenizer tool_call schema topology image

fuzz() {
  local corpus=build-fuzz/corpus/$1 verdict=clean
  "build-fuzz/tests/bin/fuzz_$1" "$corpus" -dict="$corpus.dict" -artifact_prefix="$corpus-" \
    -max_total_time="${FUZZ_SECONDS:-600}" -timeout=120 -entropic_scale_per_exec_time=1 \
    2>"$corpus.log" || verdict=FAILED
  echo "$1: $verdict; $(tail -n 1 "$corpus.log") (see $corpus.log)"
  [[ $verdict == clean ]]
}
export -f fuzz
# shellcheck disable=SC2016 # The inner shell expands it.
printf '%s\n' "$@" | xargs -P "${FUZZ_JOBS:-$(nproc)}" -n 1 bash -c 'fuzz "$0"'
