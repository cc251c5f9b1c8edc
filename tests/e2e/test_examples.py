"""The gRPC clients in docs/api.md, built and run as it says."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from families import ANSWER
from harness import ROOT, environment

BLOCKS = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/api.md").read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize("language, name", [("python", "client.py"), ("cpp", "client.cc")])
def test_a_client(serve_family, tmp_path, language, name):
    (index,) = (i for i, (kind, _) in enumerate(BLOCKS) if kind == language)
    source, commands = BLOCKS[index][1], BLOCKS[index + 1][1]
    (tmp_path / name).write_text(source)
    shutil.copytree(ROOT / "proto", tmp_path / "proto")
    commands = commands.replace("127.0.0.1:50051", serve_family("qwen3").grpc)
    env = environment(no_proxy="127.0.0.1")
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    command = ["bash", "-ec", commands.replace("Hello", "[[answer]]")]
    assert subprocess.check_output(command, cwd=tmp_path, env=env).decode() == ANSWER + "\n"
