#!/usr/bin/env python3
"""Measures make_model.py's model on GPU 0 with most of its experts outside VRAM.

limits: the time to start, the memory used, and decoding with less RAM than experts.
paths: each prompt path beside the automatic choice, with all cores and with four.
budgets: decoding against the VRAM budget.
"""

import contextlib
import os
import statistics
import sys
import time
from pathlib import Path

from checks import run_checks
from measure import decode_speed, prompt, stream
from servers import serving_yoke, status_of, watching_memory
from tables import print_table

EIGHT_GIB = ["--devices", "0", "--vram-mib", "8192"]
LENGTHS = [128, 512, 2048, 8192, 20000, 60000]
BUDGETS_MIB = [4096, 6144, 8192, 12288, 16384]


def warm_decode_speed(url: str) -> float:
    """The median of three replies, after one that warms up."""
    return statistics.median([decode_speed(url, prompt(32)) for _ in range(4)][1:])


def check_limits(program: Path, model: str) -> None:
    rows = []
    for name, options in [("Ample", []), ("`--ram-mib 15360`", ["--ram-mib", "15360"])]:
        start = time.monotonic()
        flags = [*EIGHT_GIB, "--context", "9000", *options]
        with contextlib.ExitStack() as stack:
            with watching_memory() as most:
                url, address = stack.enter_context(serving_yoke(program, model, flags))
                ready = time.monotonic() - start
                stream(url, prompt(8192), 64)
            speed = warm_decode_speed(url)
            from_file = int(status_of(program, address)["experts"]["traffic"]["file_bytes"])
        rows.append(
            [name, f"{ready:.1f}", f"{most[0]:,}", f"{most[1]:,}", f"{speed:.1f}", str(from_file)]
        )
    heads = [
        "RAM",
        "Ready, s",
        "Most VRAM, MiB",
        "Most RAM, MiB",
        "`decode`",
        "Bytes from the file",
    ]
    print_table(heads, rows)


def prompt_speeds(url: str, best: dict[int, float]) -> dict[int, float]:
    """Leaves out a length at which this server is less than half as fast as `best`."""
    speeds = {}
    for length in LENGTHS:
        limit = 2 * length / best[length] if length in best else 300
        runs = 5 if length <= 2048 else 3 if length <= 8192 else 1
        try:
            times = [stream(url, prompt(length), 1, limit)[0] for _ in range(runs)]
            speeds[length] = length / statistics.median(times)
        except TimeoutError:
            stream(url, prompt(1), 1)  # Waits for the chunks that were under way.
    return speeds


def check_paths(program: Path, model: str) -> None:
    allowed = sorted(os.sched_getaffinity(0))
    rows = []
    for cores in (len(allowed), 4):
        os.sched_setaffinity(0, allowed[:cores])
        best: dict[int, float] = {}
        for path in ("borrowed", "own", "cpu", "auto"):
            flags = [*EIGHT_GIB, "--context", "60064", "--prompt-path", path]
            with serving_yoke(program, model, [*flags, "--conversation-cache-mib", "0"]) as (
                url,
                _,
            ):
                stream(url, prompt(32), 8)
                speeds = prompt_speeds(url, {} if path == "auto" else best)
            print(path, cores, speeds, file=sys.stderr)
            cells = [f"{speeds[n]:,.0f}" if n in speeds else "stopped" for n in LENGTHS]
            rows.append([f"`{path}`, {cores} cores", *cells])
            if path != "auto":
                best = {n: max(best.get(n, 0), speeds.get(n, 0)) for n in LENGTHS}
        rows.append(["`auto` over the best", *(f"{speeds[n] / best[n]:.2f}" for n in LENGTHS)])
    os.sched_setaffinity(0, allowed)
    print_table(["Tokens/s", *(f"{n:,}" for n in LENGTHS)], rows)


def check_budgets(program: Path, model: str) -> None:
    speeds, hit_rates = {}, []
    for mib in BUDGETS_MIB:
        flags = ["--devices", "0", "--vram-mib", str(mib), "--context", "9000"]
        with serving_yoke(program, model, flags) as (url, address):
            speeds[mib] = warm_decode_speed(url)
            hit_rates.append(status_of(program, address)["experts"]["hit_rate"])
    rows = [
        ["`decode`", *(f"{speed:.1f}" for speed in speeds.values())],
        ["Hit rate", *(f"{rate:.0%}" for rate in hit_rates)],
    ]
    print_table(["`--vram-mib`", *(f"{mib:,}" for mib in speeds)], rows)


if __name__ == "__main__":
    run_checks(__doc__, {"limits": check_limits, "paths": check_paths, "budgets": check_budgets})
