"""tidy.py BUILD FILE... runs clang-tidy on those files that have not passed as they are now.

Most of its time goes into headers, so files that are compiled alike are first tried as one.
"""

import dataclasses
import functools
import hashlib
import json
import os
import re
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
# Clang cannot read GCC's precompiled header, which would also hide a missing #include.
PRECOMPILED = re.compile(r' -Winvalid-pch -include (?:"[^"]*"|\S+)')
# Names that are declared at the start of a line. A miss costs only time.
DECLARED = re.compile(
    r"^(?:(?:struct|class|enum|enum class) (\w+)"
    r"|(?!namespace|using)\w[^(=\n]*[ *&](\w+)(?: =|[(\[{]))",
    re.MULTILINE,
)


@dataclasses.dataclass
class Source:
    path: Path
    options: list[str]
    names: set[str]
    mark: Path  # Exists once it has passed.


@functools.cache
def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def sources_of(unit: Path) -> list[Path]:
    if unit.parent.name != "Unity":
        return [unit]
    return list(map(Path, re.findall(r'#include "(.*)"', unit.read_text())))


def read_source(version: str, entry: dict[str, str]) -> Source:
    """Its mark covers the tool, its settings, the compiler's options and all that it includes."""
    path, command = Path(entry["file"]), shlex.split(PRECOMPILED.sub("", entry["command"]))
    options = command[: command.index("-o")]
    rule = subprocess.check_output([*options, "-M", path], cwd=entry["directory"], text=True)
    inputs = [Path(entry["directory"], name) for name in shlex.split(rule.replace("\\\n", ""))[1:]]
    parts = [version, *TIDY, *options, *map(digest, [*inputs, ROOT / ".clang-tidy"])]
    # A checkout in another place shares the results.
    mark = hashlib.sha256("\n".join(parts).replace(str(ROOT), "").encode()).hexdigest()
    return Source(
        path, options, set(map("".join, DECLARED.findall(path.read_text()))), PASSED / mark
    )


def can_join(source: Source, other: Source) -> bool:
    is_alike = (source.path.parent, source.options) == (other.path.parent, other.options)
    return is_alike and source.names.isdisjoint(other.names)


def make_groups(sources: list[Source]) -> list[list[Source]]:
    groups: list[list[Source]] = []
    for source in sources:
        fitting = (group for group in groups if all(can_join(source, other) for other in group))
        if group := next(fitting, None):
            group.append(source)
        else:
            groups.append([source])
    return sorted(groups, key=len, reverse=True)


def count_failures(group: list[Source]) -> int:
    """A group that fails is halved, since its files may only be unfit for each other."""
    *others, last = group
    includes = [f"--extra-arg=--include={source.path}" for source in others]
    command = [*TIDY, *includes, str(last.path), "--", *last.options[1:]]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode == 0:
        for source in group:
            source.mark.touch()
        return 0
    if not others:
        print(result.stdout or result.stderr, flush=True)
        return 1
    half = len(group) // 2
    return count_failures(group[:half]) + count_failures(group[half:])


def main() -> int:
    build = Path(sys.argv[1])
    database = json.loads((build / "compile_commands.json").read_text())
    compiled = {
        path.resolve(): entry | {"file": str(path)}
        for entry in database
        for path in sources_of(Path(entry["file"]))
    }
    entries = [
        compiled[path] for name in sys.argv[2:] if (path := Path(name).resolve()) in compiled
    ]
    version = subprocess.check_output([TIDY[0], "--version"], text=True).splitlines()[0]
    PASSED.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(JOBS) as pool:
        sources = pool.map(functools.partial(read_source, version), entries)
        groups = make_groups([source for source in sources if not source.mark.exists()])
        failures = sum(pool.map(count_failures, groups))
    unbuilt = len(sys.argv[2:]) - len(entries)
    print(f"clang-tidy: {failures} of {len(entries)} files fail; {unbuilt} are not in this build")
    return 0 if entries and not failures else 1


if __name__ == "__main__":
    sys.exit(main())
