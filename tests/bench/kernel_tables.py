"""Turns gpu_bench's timings into tables."""

import json
import subprocess
from typing import Any

from tables import print_table

LAYERS = 48
OPS = [
    "Norm and QKV",
    "Attention after 160 tokens",
    "Output projection",
    "Norm and router",
    "Top-k, gate and up",
    "Down and sum",
]
FORMATS = ["Q4_K", "Q8_0", "Q6_K", "IQ4_XS", "IQ3_XXS", "MXFP4"]
Results = dict[str, dict[str, Any]]


def run_kernels(program: str) -> Results:
    """Cases by their names, as in Layer/1/160/6, and formats by theirs."""
    cases = "--benchmark_filter=Layer/1/160/|Format/[0-9]+/1/|Sample/40/100"
    output = json.loads(subprocess.check_output([program, cases, "--benchmark_format=json"]))
    return {
        case["label"] if "Format" in case["name"] else case["name"].split("/iter")[0]: case
        for case in output["benchmarks"]
    }


def print_step(results: Results, bytes_per_second: float) -> None:
    parts, before = [], {"real_time": 0.0, "bytes": 0.0}
    for count, name in enumerate(OPS, 1):
        case = results[f"Layer/1/160/{count}"]
        micros, size = (case[key] - before[key] for key in ("real_time", "bytes"))
        parts.append((name, LAYERS, micros, size))
        before = case
    for name, key in [("Output head", "Q6_K"), ("Sampling", "Sample/40/100")]:
        parts.append((name, 1, results[key]["real_time"], results[key]["bytes"]))
    step_micros = sum(count * micros for _, count, micros, _ in parts)
    parts.append(("Whole step", 1, step_micros, sum(count * size for _, count, _, size in parts)))
    print_table(
        ["Part", "In a step", "MB", "µs", "Floor, µs"],
        (
            [
                name,
                str(count),
                f"{size / 1e6:,.1f}",
                f"{micros:,.1f}",
                f"{1e6 * size / bytes_per_second:,.1f}",
            ]
            for name, count, micros, size in parts
        ),
    )


def print_formats(results: Results) -> None:
    def row(name: str) -> list[str]:
        case, base = results[name], results[FORMATS[0]]
        weights = base["real_time"] / case["real_time"]
        rate = f"{case['bytes'] / case['real_time'] / 1e3:,.0f}"
        return [name, rate, f"{weights:.0%}", f"{weights * case['bytes'] / base['bytes']:.0%}"]

    print_table(["Format", "GB/s", "Of Q4_K's weights/s", "Of its bytes/s"], map(row, FORMATS))
