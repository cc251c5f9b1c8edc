"""The command line of a script that offers several measurements of one model."""

import argparse
from collections.abc import Callable, Mapping
from pathlib import Path

from servers import ROOT

Check = Callable[[Path, str, bool], None]  # Takes the program, the model and whether to write.


def run_checks(description: str, checks: Mapping[str, Check]) -> None:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", help="as described above")
    parser.add_argument("checks", nargs="+", choices=checks)
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument("--write", action="store_true", help="into docs/performance.md")
    args = parser.parse_args()
    for name in args.checks:
        checks[name](args.build / "bin/yoke", args.model, args.write)
