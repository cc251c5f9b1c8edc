#!/usr/bin/env python3
"""Measures long contexts on GPU 0, with make_model.py's files.

longest (flash-next): prompts of 26,000 and 262,000 tokens in 22 GiB.
int8 (qwen3-30b): each type of KV at 32,768 tokens.
turns (qwen3-30b): eight conversations of 20,000 tokens that take turns in 8 GiB.
"""

import statistics
from pathlib import Path

from checks import run_checks
from measure import decode_speed, prompt, stream
from servers import plan_of, serving_yoke, watching_memory
from tables import print_table


def check_longest(program: Path, model: str) -> None:
    flags = ["--devices", "0", "--vram-mib", "22528", "--context", "262144"]
    planned = int(plan_of(program, model, flags)["ranks"][0]["memory"]["total_bytes"]) >> 20
    rows = []
    with watching_memory() as most, serving_yoke(program, model, flags) as (url, _):
        stream(url, prompt(32), 8)
        for length in (26_000, 262_000):
            first, last = stream(url, prompt(length), 64, 900)
            speeds = (f"{length / first:,.0f}", f"{63 / (last - first):.1f}")
            rows.append([f"{length:,}", f"{first:.2f}", *speeds, f"{most[0]:,}", f"{planned:,}"])
    heads = ["Prompt", "Seconds", "Tokens/s", "Then decoding", "Most VRAM, MiB", "Planned, MiB"]
    print_table(heads, rows)


def check_int8(program: Path, model: str) -> None:
    depth, rows = 32768, []
    for kind in ("f16", "int8"):
        flags = ["--devices", "0", "--context", "40960", "--parallel", "1", "--kv", kind]
        kv_mib = int(plan_of(program, model, flags)["ranks"][0]["memory"]["kv_bytes"]) >> 20
        with serving_yoke(program, model, [*flags, "--conversation-cache-mib", "0"]) as (url, _):
            prompts, decoding = [], []
            for _ in range(3):
                tokens = prompt(depth)
                prompts.append(depth / stream(url, tokens, 1)[0])
                decoding.append(decode_speed(url, tokens))
        speeds = (f"{statistics.median(runs):,.1f}" for runs in (decoding, prompts))
        rows.append([f"`{kind}`", f"{kv_mib:,}", *speeds])
    heads = ["`--kv`", "KV for 40,960 tokens, MiB", "`decode_at_32768`", "`prefill_32768`"]
    print_table(heads, rows)


def check_turns(program: Path, model: str) -> None:
    flags = ["--devices", "0", "--vram-mib", "8192", "--context", "21000"]
    with serving_yoke(program, model, [*flags, "--conversation-cache-mib", "16384"]) as (url, _):
        conversations = [prompt(20_000) for _ in range(8)]
        for tokens in conversations:
            stream(url, tokens, 8)
        waits = []
        for tokens in conversations * 2:
            tokens += prompt(32)
            waits.append(1000 * stream(url, tokens, 8)[0])
    row = [f"{len(waits)}", f"{statistics.median(waits):.0f}", f"{max(waits):.0f}"]
    print_table(["Follow-ups", "Median wait, ms", "Longest, ms"], [row])


if __name__ == "__main__":
    run_checks(__doc__, {"longest": check_longest, "int8": check_int8, "turns": check_turns})
