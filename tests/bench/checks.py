"""The scripts' command lines."""

import argparse
from collections.abc import Callable, Mapping
from pathlib import Path

from servers import ROOT

PROFILES = ["2080ti", "3090", "5090"]
Check = Callable[[Path, str], None]  # Takes the program and the model.


def parse_arguments(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Adds the options that every script has. A profile's folder becomes `build`."""
    builds = parser.add_mutually_exclusive_group()
    builds.add_argument("--build", type=Path, default=ROOT / "build")
    builds.add_argument("--profile", choices=PROFILES, help="the build of that CMake preset")
    args = parser.parse_args()
    if args.profile:
        if getattr(args, "peer", None):
            parser.error("a profile's figures are simulated, so it takes no --peer")
        args.build = ROOT / f"build-{args.profile}"
        print(f"Simulated: the {args.profile} profile.\n", flush=True)
    return args


def run_checks(description: str, checks: Mapping[str, Check]) -> None:
    """For a script that offers several measurements of one model."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", help="as described above")
    parser.add_argument("checks", nargs="+", choices=checks)
    args = parse_arguments(parser)
    for name in args.checks:
        checks[name](args.build / "bin/yoke", args.model)
