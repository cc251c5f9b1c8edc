#!/usr/bin/env python3
"""Measures images on GPU 0.

encoder (tests/data/images/qwen35moe.gguf): the time and VRAM of an encoder of the real size.
"""

import base64
import json
import random
import statistics
import tempfile
import time
import urllib.request
from pathlib import Path

from checks import run_checks
from servers import plan_of, serving_yoke
from synthetic_images import png, write_encoder
from tables import print_table

MODEL_WIDTH = 64
SIZES = [(512, 512), (1024, 1024), (1920, 1080)]


def ask(url: str, width: int, height: int) -> float:
    """The seconds to the first token after an image that the server has not seen."""
    slopes = random.sample(range(256), 2)
    image = base64.b64encode(png(width, height, lambda x, y: x * slopes[0] + y * slopes[1]))
    part = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{image.decode()}"}}
    body = json.dumps({"messages": [{"role": "user", "content": [part]}], "max_tokens": 1}).encode()
    start = time.monotonic()
    urllib.request.urlopen(url + "/v1/chat/completions", body, 600).close()
    return time.monotonic() - start


def check_encoder(program: Path, model: str) -> None:
    flags = ["--devices", "0", "--context", "4096", "--mmproj"]

    def planned_mib(encoder: str) -> int:
        (rank,) = plan_of(program, model, [*flags, encoder])["ranks"]
        return int(rank["memory"]["total_bytes"]) >> 20

    with tempfile.NamedTemporaryFile(suffix=".gguf") as encoder:
        write_encoder(Path(encoder.name), MODEL_WIDTH)
        mib = planned_mib(encoder.name) - planned_mib("off")
        with serving_yoke(program, model, [*flags, encoder.name]) as (url, _):
            waits = [statistics.median(ask(url, *size) for _ in range(3)) for size in SIZES]
    heads = ["Pixels", *(f"{width} × {height}" for width, height in SIZES)]
    rows = [["First token, ms", *(f"{1000 * wait:.0f}" for wait in waits)]]
    print_table(heads, rows)
    print(f"The plan gives the encoder {mib:,} MiB.")


if __name__ == "__main__":
    run_checks(__doc__, {"encoder": check_encoder})
