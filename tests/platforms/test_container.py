"""The image on CPU ranks, confined as the Kubernetes manifests confine it."""

import contextlib
import os
import shutil
import subprocess

import pytest
from daemons import free_port
from harness import CPU, HELLO, ROOT, TINY, Process, Server

KEY = {"Authorization": "Bearer 0123456789abcdef"}


@pytest.fixture(scope="module")
def image():
    """YOKE_IMAGE names one that has been built already."""
    if given := os.environ.get("YOKE_IMAGE"):
        return given
    options = ["--network=host", "--build-arg=CUDA_ARCHITECTURES=none", "--tag=yoke-test"]
    file = ROOT / "deploy/container/Containerfile"
    subprocess.run(["podman", "build", *options, f"--file={file}", ROOT], check=True)
    return "yoke-test"


@pytest.fixture
def yoke(image, tmp_path):
    """A program that takes `yoke`'s arguments, and runs them in a container."""
    files = tmp_path / "files"
    files.mkdir()
    shutil.copy(TINY, files / "model.gguf")
    (files / "api-key").write_text(KEY["Authorization"].split()[1])
    (files / "cluster-key").write_text("fedcba9876543210" * 2)
    program = tmp_path / "yoke"
    program.write_text(f"""#!/bin/sh
exec podman run --rm --network=host --read-only --cap-drop=ALL --security-opt=no-new-privileges \\
  --volume={ROOT}/deploy/kubernetes/base:/etc/yoke:ro \\
  --volume={files}:/run/secrets/yoke:ro {image} "$@"
""")
    program.chmod(0o755)
    return program


def serve(yoke, *options):
    model = "/run/secrets/yoke/model.gguf"
    return Server(model, *CPU, "--config", "/etc/yoke/yoke.conf", *options, program=yoke)


def test_the_user_is_not_root(image):
    command = ["podman", "run", "--rm", "--network=none", "--entrypoint=id", image, "-u"]
    assert subprocess.check_output(command, text=True) == "10001\n"


def test_probes_need_no_key_and_a_stop_drains(yoke):
    body = {"messages": HELLO, "max_tokens": 2000, "ignore_eos": True, "stream": True}
    with serve(yoke, "--ranks", 2, "--context", 4096) as server:
        for probe in ("/", "/health"):
            assert server.request("GET", probe).status_code == 200
        assert server.post(body).status_code == 401
        with contextlib.closing(server.post(body, headers=KEY, stream=True)) as reply:
            server.process.terminate()
            assert '"finish_reason":"length"' in reply.text
        assert server.process.wait(30) == 0


def test_one_container_joins_another(yoke):
    address, key = (
        f"127.0.0.1:{free_port()}",
        ["--cluster-key-file", "/run/secrets/yoke/cluster-key"],
    )
    with (
        Process("join", address, *key, program=yoke),
        serve(yoke, "--hosts", 2, "--cluster", address, *key) as server,
    ):
        plan = server.request("GET", "/status", headers=KEY).json()["plan"]
        assert {rank["host"] for rank in plan["ranks"]} == {0, 1}
        assert server.post({"messages": HELLO, "max_tokens": 4}, headers=KEY).status_code == 200
