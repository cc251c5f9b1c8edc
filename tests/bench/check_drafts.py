#!/usr/bin/env python3
"""Measures drafting.

drafts (a trained model): an edited copy of a file, and new prose, in one, two and four streams.
misses (make_model.py's qwen3-30b, on GPU 0): what auto costs where drafts are rejected.
head (its flash-next with --draft-head, on GPU 0): verify batches of each size, in 22 GiB.
"""

import contextlib
import itertools
import json
import statistics
import subprocess
import time
import urllib.request
from pathlib import Path

from checks import run_checks
from measure import decode_speed, prompt
from servers import plan_of, serving_yoke, status_of
from shapes import SHAPES
from tables import print_table

SETTINGS = ("off", "auto", "on")
RUNS = 5
SOURCE = """\
def read_orders(path):
    orders = []
    with open(path, encoding="utf-8") as file:
        for number, line in enumerate(file, start=1):
            name, _, amount = line.strip().partition(";")
            if not amount:
                raise ValueError(f"line {number} has no amount")
            orders.append((name, float(amount)))
    return orders


def totals_by_name(orders):
    totals = {}
    for name, amount in orders:
        totals[name] = totals.get(name, 0.0) + amount
    return dict(sorted(totals.items(), key=lambda item: -item[1]))


def print_report(orders, width=40):
    totals = totals_by_name(orders)
    largest = max(totals.values(), default=1.0)
    for name, total in totals.items():
        bar = "#" * round(width * total / largest)
        print(f"{name:<20} {total:>10.2f} {bar}")
    print(f"{len(orders)} orders, {sum(totals.values()):.2f} in all")
"""
# Greedy prose would fall into a loop, which drafts would follow.
REQUESTS: dict[str, dict[str, object]] = {
    "A renaming": {
        "prompt": f"```python\n{SOURCE}```\n\nThe same, with `orders` renamed to `sales`:\n\n"
        "```python\ndef read_sales(path):\n    sales = []\n",
        "temperature": 0,
        "stop": "```",
    },
    "New prose": {
        "prompt": "A short history of the canals of Europe, from Roman times to the present.\n\n",
        "temperature": 1,
        "seed": 1,
        "ignore_eos": True,
    },
}


def speed(url: str, request: dict[str, object]) -> float:
    """In tokens a second, over the whole request and all of its streams."""
    body = json.dumps({**request, "max_tokens": 200}).encode()
    start = time.monotonic()
    with urllib.request.urlopen(url + "/v1/completions", body, 600) as reply:
        return int(json.load(reply)["usage"]["completion_tokens"]) / (time.monotonic() - start)


def check_drafts(program: Path, model: str) -> None:
    rows = []
    for (name, single), streams in itertools.product(REQUESTS.items(), (1, 2, 4)):
        request = {**single, "n": streams}
        with contextlib.ExitStack() as stack:
            servers = [
                stack.enter_context(serving_yoke(program, model, ["--context", "2048"], setting))
                for setting in SETTINGS
            ]
            # The first run caches the prompt.
            runs = [[speed(url, request) for url, _ in servers] for _ in range(1 + RUNS)][1:]
            drafts = status_of(program, servers[1][1]).get("drafts")
        speeds = [statistics.median(column) for column in zip(*runs, strict=True)]
        said = [f"{drafts['acceptance_rate']:.0%}", f"{drafts['gain']:.2f}"] if drafts else ["", ""]
        ratio = statistics.median(auto / off for off, auto, _ in runs)
        rows.append([name, str(streams), *(f"{s:.1f}" for s in speeds), f"{ratio:.2f}", *said])
    heads = [
        "Tokens/s",
        "Streams",
        *(f"`{s}`" for s in SETTINGS),
        "`auto` over `off`",
        "Accepted",
        "Its estimate",
    ]
    print_table(heads, rows)


def check_misses(program: Path, model: str) -> None:
    """Both servers get the same prompts and seeds, and so write much the same text."""
    rows, prompts = [], [prompt(32) for _ in range(1 + 2 * RUNS)]
    for name, budget in [("All in VRAM", []), ("8 GiB", ["--vram-mib", "8192"])]:
        flags = ["--devices", "0", "--context", "9000", *budget]
        with (
            serving_yoke(program, model, flags, "off") as (off, _),
            serving_yoke(program, model, flags, "auto") as (auto, address),
        ):
            runs = [[decode_speed(url, tokens) for url in (off, auto)] for tokens in prompts][1:]
            drafted = status_of(program, address)["drafts"]["drafted_tokens"]
        speeds = [statistics.median(column) for column in zip(*runs, strict=True)]
        ratio = statistics.median(second / first for first, second in runs)
        rows.append([name, *(f"{speed:.1f}" for speed in speeds), f"{ratio:.3f}", drafted])
    heads = ["`decode`", "`off`", "`auto`", "`auto` over `off`", "Drafted tokens"]
    print_table(heads, rows)


def check_head(program: Path, model: str) -> None:
    flags, acceptance = ["--devices", "0", "--vram-mib", "22528", "--context", "9000"], 0.8
    prompts = [prompt(32, SHAPES["flash-next"].vocabulary) for _ in range(1 + RUNS)]
    speeds = {}
    for setting in ("off", "auto"):
        with serving_yoke(program, model, flags, setting) as (url, address):
            speeds[setting] = statistics.median([decode_speed(url, p) for p in prompts][1:])
            drafts = status_of(program, address).get("drafts")
    row = [*(f"{s:.1f}" for s in speeds.values()), f"{speeds['auto'] / speeds['off']:.2f}"]
    heads = ["Tokens/s", "`off`", "`auto`", "`auto` over `off`", "Accepted"]
    print_table(heads, [["`decode`", *row, f"{drafts['acceptance_rate']:.0%}"]])

    plan = json.dumps(plan_of(program, model, [*flags, "--speculate", "on"]))
    bench = program.parents[1] / "tests/bin/verify_bench"
    lines = subprocess.check_output([bench, model], input=plan, text=True).splitlines()
    rows = []
    for size in map(json.loads, lines):
        tokens = sum(acceptance**depth for depth in range(size["rows"]))
        times = size["drafting_ms"], size["verifying_ms"]
        gain = 1000 * tokens / sum(times) / speeds["off"]
        figures = (f"{n:.2f}" for n in (*times, tokens, gain))
        rows.append([str(size["rows"]), f"{size['missed_mb']:,.0f}", *figures])
    heads = ["Rows", "Missed MB", "Drafting, ms", "Verifying, ms", "Tokens at 80%"]
    print_table([*heads, "Calculated gain"], rows)


if __name__ == "__main__":
    run_checks(__doc__, {"drafts": check_drafts, "misses": check_misses, "head": check_head})
