#!/usr/bin/env python3
"""Measures make_model.py's files on GPU 0, with all weights in VRAM.

share: decoding, the share of the card's bandwidth that it uses, and a prompt of 8,192 tokens.
"""

import re
import statistics
import subprocess
from pathlib import Path

from checks import run_checks
from measure import decode_speed, prompt, stream
from servers import serving_yoke, vram_rate
from tables import print_table

FLAGS = ["--devices", "0", "--context", "9000"]
PROMPT_TOKENS = 8192
RUNS = 3


def step_bytes(program: Path, model: str) -> int:
    """What the ops of one decode step read."""
    command = [str(program), "plan", model, "--program", *FLAGS]
    listing = subprocess.check_output(command, text=True).partition("Program of rank")[2]
    return sum(map(int, re.findall(r" (\d+) B ", listing)))


def check_share(program: Path, model: str) -> None:
    size, rate = step_bytes(program, model), vram_rate(program, model)
    with serving_yoke(program, model, FLAGS) as (url, _):
        stream(url, prompt(32), 8)
        decode = statistics.median(decode_speed(url, prompt(32)) for _ in range(RUNS))
        seconds = statistics.median(stream(url, prompt(PROMPT_TOKENS), 1)[0] for _ in range(RUNS))
    figures = {
        "MB a step": f"{size / 1e6:,.0f}",
        "VRAM, GB/s": f"{rate / 1e9:,.0f}",
        "`decode`": f"{decode:.1f}",
        "Share": f"{decode * size / rate:.0%}",
        f"`prefill_{PROMPT_TOKENS}`": f"{PROMPT_TOKENS / seconds:,.0f}",
    }
    print_table(list(figures), [list(figures.values())])


if __name__ == "__main__":
    run_checks(__doc__, {"share": check_share})
