#!/usr/bin/env python3
"""Measure Yoke, and llama.cpp if it is given, on make_model.py's model, one after the other.

Prints a table. With --write, that table and its plot also replace the ones in docs/performance.md.
"""

import argparse
import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
Figures = dict[str, float]


@dataclass
class Trial:
    flags: str  # The server's.
    cases: str  # measure.py's.


@dataclass
class Suite:
    layers: int
    yoke: Trial
    peer: list[Trial]  # For each case, the best of these counts.


CORES = len(os.sched_getaffinity(0))
PEER_GPU = "-fa on -fit off -ngl 99 -lm none -b 4096 -ub 4096"
PEER_CPU = "-fa on -fit off -ngl 0 -dev none -lm none -c 4096"
SUITES = {
    "gpu": Suite(
        48,
        Trial("--devices 0 --context 40960", "--depth 32768 --streams 16"),
        [
            Trial(f"{PEER_GPU} -c 40960 -np 1 -bs", "--prefill --depth 32768"),
            Trial(f"{PEER_GPU} -c 40960 -np 1", ""),
            Trial(f"{PEER_GPU} -c 16384 -np 16 -bs", "--prefill --streams 16"),
        ],
    ),
    "cpu": Suite(
        4,
        Trial("--devices cpu --context 4096", "--prefill 512"),
        [Trial(f"{PEER_CPU} -t {n}", "--prefill 512") for n in {CORES, CORES - CORES // 8}],
    ),
}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextlib.contextmanager
def serving(command: list[str], url: str) -> Iterator[None]:
    with tempfile.TemporaryFile("w+") as log:
        server = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + 600
            while not is_healthy(url):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise SystemExit(f"{command[0]} did not start:\n{log.read()[-2000:]}")
                time.sleep(0.2)
            yield
        finally:
            server.terminate()
            server.wait()


def is_healthy(url: str) -> bool:
    try:
        urllib.request.urlopen(url + "/health", timeout=5).close()
    except OSError:
        return False
    return True


def measure(command: list[str], port: int, trial: Trial) -> Figures:
    url = f"http://127.0.0.1:{port}"
    with serving(command + trial.flags.split(), url):
        client = [sys.executable, str(HERE / "measure.py"), url, *trial.cases.split()]
        figures: Figures = json.loads(subprocess.check_output(client))
    print(Path(command[0]).name, trial.flags, figures, file=sys.stderr)
    return figures


def measure_yoke(program: str, model: str, suite: Suite) -> Figures:
    port = free_port()
    addresses = ["--http", f"127.0.0.1:{port}", "--grpc", "127.0.0.1:0"]
    return measure([program, "serve", model, "--speculate", "off", *addresses], port, suite.yoke)


def measure_peer(program: str, model: str, suite: Suite) -> Figures:
    best: Figures = {}
    for trial in suite.peer:
        port = free_port()
        command = [program, "-m", model, "--host", "127.0.0.1", "--port", str(port)]
        for case, speed in measure(command, port, trial).items():
            best[case] = max(speed, best.get(case, 0))
    return best


def table(yoke: Figures, peer: Figures) -> str:
    lines = ["| Tokens/s | Yoke | llama.cpp | Ratio |", "| --- | ---: | ---: | ---: |"]
    for case, speed in yoke.items():
        other = f"{peer[case]:,.0f} | {speed / peer[case]:.2f}" if case in peer else " | "
        lines.append(f"| `{case}` | {speed:,.0f} | {other} |")
    return "\n".join(lines)


def plot(yoke: Figures, peer: Figures) -> str:
    """A bar for each case's ratio, as SVG."""
    ratios = {case: speed / peer[case] for case, speed in yoke.items()}
    left, height = 140, 30 * len(ratios) + 30
    unit = 400 / max(1, *ratios.values())
    parts = [f'<rect width="600" height="{height}" fill="white"/>']
    for row, (case, ratio) in enumerate(ratios.items()):
        y, width = 30 * row + 5, ratio * unit
        parts += [
            f'<text x="{left - 8}" y="{y + 15}" text-anchor="end">{case}</text>',
            f'<rect x="{left}" y="{y}" width="{width:.0f}" height="20" fill="#4c78a8"/>',
            f'<text x="{left + width + 6:.0f}" y="{y + 15}">{ratio:.2f}</text>',
        ]
    parts += [
        f'<path d="M{left + unit:.0f} 0V{height - 22}" stroke="black" stroke-dasharray="4"/>',
        f'<text x="{left + unit:.0f}" y="{height - 7}" text-anchor="middle">llama.cpp</text>',
    ]
    style = f'width="600" height="{height}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {style}>', *parts, "</svg>\n"])


def write_docs(name: str, yoke: Figures, peer: Figures) -> None:
    page = ROOT / "docs/performance.md"
    between = rf"(?s)(?<=<!-- {name} -->\n).*?(?=<!-- end -->)"
    page.write_text(re.sub(between, table(yoke, peer) + "\n", page.read_text(), count=1))
    (ROOT / f"docs/performance-{name}.svg").write_text(plot(yoke, peer))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--model", required=True, help="made here if it does not exist")
    parser.add_argument("--yoke", default=str(ROOT / "build/bin/yoke"))
    parser.add_argument("--peer", help="the path of llama-server")
    parser.add_argument("--write", action="store_true")
    args = parser.parse_args()
    if args.write and not args.peer:
        parser.error("--write needs --peer")
    suite = SUITES[args.suite]
    if not Path(args.model).exists():
        maker = [sys.executable, str(HERE / "make_model.py"), args.model]
        subprocess.run([*maker, "--layers", str(suite.layers)], check=True)

    yoke = measure_yoke(args.yoke, args.model, suite)
    peer = measure_peer(args.peer, args.model, suite) if args.peer else {}
    print(table(yoke, peer))
    if args.write:
        write_docs(args.suite, yoke, peer)


if __name__ == "__main__":
    main()
