#!/usr/bin/env python3
"""Sets the plan's predicted decode time and VRAM beside the measured ones, on GPU 0.

A share of a split is timed alone, without its exchanges. Fails if a time is off by more than 20%,
or the VRAM by more than 3%.
"""

import argparse
import json
import re
import subprocess
from pathlib import Path
from typing import Any

from checks import parse_arguments
from servers import plan_of, serving_yoke, status_of, vram_mib
from tables import print_table

CONTEXT = ["--context", "8192", "--parallel", "4"]
Row = tuple[str, float, float, float]  # What, predicted, measured, and the error allowed.


def time_share(build: Path, model: str, machine: dict[str, Any], ranks: int) -> Row:
    options = ["--devices", ",".join("0" * ranks), "--split", "tensor", "--topology", "/dev/stdin"]
    plan = plan_of(build / "bin/yoke", model, options + CONTEXT, json.dumps(machine))
    predicted = 1e3 * plan["prediction"]["decode_steps"][0]["compute_seconds"][0]
    output = subprocess.check_output([build / "tests/bin/shard_bench", model, str(ranks), "0"])
    (measured,) = re.findall(r"measured (\S+) ms", output.decode())
    return f"Decode step of one rank of {ranks}, ms", predicted, float(measured), 0.2


def measure_vram(build: Path, model: str, devices: str) -> Row:
    options = ["--devices", devices, "--split", "tensor", *CONTEXT]
    before = vram_mib()
    with serving_yoke(build / "bin/yoke", model, options) as (_, address):
        plan = status_of(build / "bin/yoke", address)["plan"]
        used = vram_mib() - before
    planned = sum(int(rank["memory"]["total_bytes"]) for rank in plan["ranks"])
    return f"VRAM with `--devices {devices}`, MiB", planned / 2**20, used, 0.03


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="make_model.py's file")
    args = parse_arguments(parser)
    doctor = [args.build / "bin/yoke", "doctor", "--devices", "0", "--json"]
    machine = json.loads(subprocess.check_output(doctor))
    rows = [time_share(args.build, args.model, machine, ranks) for ranks in (1, 2, 4)]
    rows += [measure_vram(args.build, args.model, devices) for devices in ("0", "0,0")]
    cells = [
        [name, f"{said:.5g}", f"{seen:.5g}", f"{said / seen - 1:+.1%}"]
        for name, said, seen, _ in rows
    ]
    print_table(["", "Predicted", "Measured", "Error"], cells)
    if any(abs(said / seen - 1) > allowed for _, said, seen, allowed in rows):
        raise SystemExit("a prediction is too far off")


if __name__ == "__main__":
    main()
