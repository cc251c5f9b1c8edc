#!/usr/bin/env python3
"""Measure Yoke, and llama.cpp if it is given, on make_model.py's models, one after the other."""

import argparse
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from checks import parse_arguments
from kernel_tables import print_formats, print_step, run_kernels
from servers import serving_peer, serving_yoke, vram_mib, vram_rate
from shapes import SHAPES
from tables import print_table

HERE = Path(__file__).resolve().parent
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
    shape: str = "qwen3-30b"


CORES = len(os.sched_getaffinity(0))
THREADS = CORES - CORES // 8
PEER_GPU = f"-fa on -fit off -ngl 99 -lm none -t {THREADS} -b 4096 -ub 4096"
PEER_8GIB = f"{PEER_GPU} -c 9000 -np 1"
PEER_CPU = "-fa on -fit off -ngl 0 -dev none -lm none -c 4096"
LARGE_MIB = 22 * 1024
QWEN36_CASES = f"--vocabulary {SHAPES['qwen3.6-35b'].vocabulary}"


def large_suite(shape: str, layers: int, cache_mib: int) -> Suite:
    """llama.cpp decodes with its cache of experts, and places whole layers for prompts."""
    peer = f"-fa on -lm none -c 9000 -np 1 -t {THREADS}"
    cases = f"--vocabulary {SHAPES[shape].vocabulary} --prefill"
    cached = f"-fit off -ngl 99 -bs -cmoe --moe-cache-mib {cache_mib} -ub 256"
    return Suite(
        layers,
        Trial(f"--devices 0 --vram-mib {LARGE_MIB} --context 9000", f"{cases} 8192"),
        [
            Trial(f"{peer} {cached}", cases),
            Trial(
                f"{peer} -fit on -fitt {{spare_mib}} -b 8192 -ub 8192", f"{cases} 8192 --tokens 4"
            ),
        ],
        shape,
    )


def resident_suite(shape: str, layers: int) -> Suite:
    cases = f"--vocabulary {SHAPES[shape].vocabulary} --prefill 8192"
    peer = Trial(f"{PEER_GPU} -c 9000 -np 1 -bs", cases)
    return Suite(layers, Trial("--devices 0 --context 9000", cases), [peer], shape)


SUITES = {
    "gpu": Suite(
        48,
        Trial("--devices 0 --context 40960", "--depth 32768 --streams 16"),
        [
            Trial(f"{PEER_GPU} -c 40960 -np 1 -bs", "--depth 32768"),
            Trial(f"{PEER_GPU} -c 40960 -np 1", ""),
            Trial(f"{PEER_GPU} -c 16384 -np 16 -bs", "--prefill --streams 16"),
        ],
    ),
    "8gib": Suite(
        48,
        Trial("--devices 0 --vram-mib 8192 --context 9000", ""),
        [
            Trial(f"{PEER_8GIB} -bs -cmoe --moe-cache-mib 5400 -ub 1024", "--prefill"),
            Trial(f"{PEER_8GIB} -ncmoe 36", "--tokens 16"),
        ],
    ),
    "qwen3.6-35b": Suite(
        40,
        Trial("--devices 0 --context 16384", f"{QWEN36_CASES} --streams 16"),
        [
            Trial(f"{PEER_GPU} -c 16384 -np 1 -bs", QWEN36_CASES),
            Trial(f"{PEER_GPU} -c 16384 -np 16 -bs", f"{QWEN36_CASES} --prefill --streams 16"),
        ],
        "qwen3.6-35b",
    ),
    "flash-next": large_suite("flash-next", 48, 17000),
    "deepseek-v4": large_suite("deepseek-v4", 12, 18300),
    "gpt-oss-120b": resident_suite("gpt-oss-120b", 24),
    "gpt-oss-120b-22gib": large_suite("gpt-oss-120b", 24, 19800),
    "glm-5.3-flash": resident_suite("glm-5.3-flash", 12),
    "glm-5.3-flash-22gib": large_suite("glm-5.3-flash", 12, 18000),
    "qwen3.8-27b": resident_suite("qwen3.8-27b", 64),
    "cpu": Suite(
        4,
        Trial("--devices cpu --context 4096", "--prefill 512"),
        [Trial(f"{PEER_CPU} -t {n}", "--prefill 512") for n in {CORES, THREADS}],
    ),
}
OLDER = Trial("--devices 0 --context 40960", "--prefill 8192")


def measure(url: str, trial: Trial) -> Figures:
    client = [sys.executable, str(HERE / "measure.py"), url, *trial.cases.split()]
    figures: Figures = json.loads(subprocess.check_output(client))
    used = "" if "cpu" in trial.flags.split() or "-dev none" in trial.flags else f"{vram_mib()} MiB"
    print(trial.flags, figures, used, file=sys.stderr)
    return figures


def measure_yoke(build: Path, model: str, trial: Trial) -> Figures:
    with serving_yoke(build / "bin/yoke", model, trial.flags.split()) as (url, _):
        return measure(url, trial)


def measure_peer(program: str, model: str, suite: Suite) -> Figures:
    best: Figures = {}
    for trial in suite.peer:
        flags = trial.flags
        if "{spare_mib}" in flags:
            flags = flags.format(spare_mib=vram_mib("free") - LARGE_MIB)
        with serving_peer(program, model, flags.split()) as url:
            for case, speed in measure(url, trial).items():
                best[case] = max(speed, best.get(case, 0))
    return best


def print_speeds(yoke: Figures, peer: Figures) -> None:
    """A case of `yoke` may have a build's name after it."""
    rows = []
    for case, speed in yoke.items():
        other = peer.get(case.split(",")[0])
        cells = [f"{other:,.1f}", f"{speed / other:.2f}"] if other else ["", ""]
        rows.append([f"`{case}`", f"{speed:,.1f}", *cells])
    print_table(["Tokens/s", "Yoke", "llama.cpp", "Ratio"], rows)


def print_kernels(build: Path, model: str) -> None:
    results = run_kernels(str(build / "tests/bin/gpu_bench"))
    print_step(results, vram_rate(build / "bin/yoke", model))
    print_formats(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--model", required=True, help="made here if it does not exist")
    parser.add_argument(
        "--older",
        type=Path,
        nargs="*",
        default=[],
        help="builds for older cards, each named for one",
    )
    parser.add_argument("--peer", help="the path of llama-server")
    args = parse_arguments(parser)
    suite = SUITES[args.suite]
    if not Path(args.model).exists():
        maker = [sys.executable, str(HERE / "make_model.py"), args.model]
        subprocess.run([*maker, "--shape", suite.shape, "--layers", str(suite.layers)], check=True)

    yoke = measure_yoke(args.build, args.model, suite.yoke)
    peer = measure_peer(args.peer, args.model, suite) if args.peer else {}
    for build in args.older:
        name = build.name.removeprefix("build-")
        yoke |= {f"{case}, {name}": n for case, n in measure_yoke(build, args.model, OLDER).items()}
    print_speeds(yoke, peer)
    if args.suite == "gpu":
        print_kernels(args.build, args.model)


if __name__ == "__main__":
    main()
