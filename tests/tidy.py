"""tidy.py BUILD FILE... runs clang-tidy on those files that have not passed as they are now."""

import functools
import hashlib
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PASSED = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "yoke/tidy"
# GCC's warnings are the build's business, and Clang does not know all its options.
TIDY = ["clang-tidy-19", "--quiet", "--extra-arg=-w"]
JOBS = 2


@functools.cache
def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def fingerprint(entry: dict[str, str], version: str) -> str:
    """Covers the tool, its settings, the compiler's options and every file that is read."""
    command = shlex.split(entry["command"])
    output = command.index("-o")
    del command[output : output + 2]
    rule = subprocess.check_output([*command, "-M"], cwd=entry["directory"], text=True)
    inputs = [Path(entry["directory"], name) for name in shlex.split(rule.replace("\\\n", ""))[1:]]
    inputs += [path for p in Path(entry["file"]).parents if (path := p / ".clang-tidy").exists()]
    parts = [version, *TIDY, *command, *map(digest, inputs)]
    # A checkout in another place shares the results.
    return hashlib.sha256("\n".join(parts).replace(str(ROOT), "").encode()).hexdigest()


def passes(build: Path, version: str, entry: dict[str, str]) -> bool:
    mark = PASSED / fingerprint(entry, version)
    if mark.exists():
        return True
    command = [*TIDY, "-p", str(build), entry["file"]]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout or result.stderr, flush=True)
        return False
    mark.touch()
    return True


def main() -> int:
    build = Path(sys.argv[1])
    database = json.loads((build / "compile_commands.json").read_text())
    compiled = {Path(entry["file"]).resolve(): entry for entry in database}
    entries = [
        compiled[path] for name in sys.argv[2:] if (path := Path(name).resolve()) in compiled
    ]
    version = subprocess.check_output([TIDY[0], "--version"], text=True).splitlines()[0]
    PASSED.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(JOBS) as pool:
        results = list(pool.map(functools.partial(passes, build, version), entries))
    unbuilt = len(sys.argv[2:]) - len(entries)
    print(
        f"clang-tidy: {sum(results)} of {len(results)} files pass; {unbuilt} are not in this build"
    )
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
