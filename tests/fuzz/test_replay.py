"""The fuzzers' seeds, and the inputs in tests/data/fuzz that once broke a parser."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def test_known_inputs_break_no_parser(tmp_path: Path) -> None:
    subprocess.run([sys.executable, ROOT / "tests/fuzz/seeds.py", tmp_path], check=True)
    folders = [tmp_path, ROOT / "tests/data/fuzz"]
    command = [ROOT / "build/tests/bin/fuzz_replay", *folders]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == 0, result.stdout[-200:] + result.stderr
    inputs = {str(path) for folder in folders for path in folder.glob("*/*")}
    assert set(result.stdout.splitlines()) == inputs and len(inputs) > 100
