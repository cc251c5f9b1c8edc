#!/usr/bin/env python3
"""Measures how long a conversation takes to resume from disk after a restart.

Experts play no part in that, so this model has Flash-Next's real KV and state sizes in 7 GB:

  make_model.py FILE --shape flash-next --experts 32 --vocabulary 8192 --table-rows 1000

The conversation folder is made beside the model, and removed at the end.
"""

import argparse
import json
import os
import tempfile
import time
import urllib.request
from pathlib import Path

from checks import parse_arguments
from measure import prompt
from servers import serving_yoke
from tables import print_table

VOCABULARY, NEW_TOKENS = 2048, 32


def first_token(url: str, tokens: list[int]) -> tuple[float, int]:
    """The seconds until it has come, and the cached tokens."""
    body = json.dumps({"prompt": tokens, "max_tokens": 1}).encode()
    request = urllib.request.Request(
        url + "/v1/completions", body, {"Content-Type": "application/json"}
    )
    start = time.perf_counter()
    with urllib.request.urlopen(request, timeout=900) as reply:
        usage = json.load(reply)["usage"]
    return time.perf_counter() - start, usage["prompt_tokens_details"]["cached_tokens"]


def drop_from_page_cache(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("--tokens", type=int, default=100_000)
    parser.add_argument("--devices", default="0")
    args = parse_arguments(parser)
    conversation, rows = prompt(args.tokens, VOCABULARY), []
    with tempfile.TemporaryDirectory(dir=args.model.parent) as name:
        flags = ["--devices", args.devices, "--context", str(args.tokens + 1024), "--parallel", "1"]
        flags += ["--conversation-dir", name]

        def measure(case: str, tokens: list[int], wanted: int) -> None:
            with serving_yoke(args.build / "bin/yoke", str(args.model), flags) as (url, _):
                seconds, cached = first_token(url, tokens)
                print(f"{case}: {seconds:.2f} s, with {cached:,} tokens cached", flush=True)
            if cached != wanted:
                raise SystemExit(f"{wanted:,} tokens should have been cached")
            rows.append([case, f"{seconds:.2f}"])

        measure("Computed", conversation, 0)
        stored = sum(path.stat().st_size for path in Path(name).iterdir())
        print(f"The folder holds {stored / 1e9:.2f} GB", flush=True)
        turns = [conversation + prompt(NEW_TOKENS, VOCABULARY) for _ in range(2)]
        measure("Resumed, with the files in the page cache", turns[0], args.tokens)
        drop_from_page_cache(Path(name))
        measure("Resumed, after dropping them from it", turns[1], args.tokens)
    print_table([f"{args.tokens:,} tokens", "Seconds"], rows)


if __name__ == "__main__":
    main()
