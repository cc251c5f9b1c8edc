import contextlib
import functools
import importlib
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from families import SCRIPTS, TEMPLATES
from harness import CPU, HEALTH, NO_PROXY, ROOT, TINY, Server, run_yoke


@functools.cache
def missing_gpu():
    """Why the GPU tests cannot run. A card that is there and does not work is a failure."""
    program = shutil.which("nvidia-smi")
    if not program or b"GPU 0" not in subprocess.run([program, "-L"], capture_output=True).stdout:
        return "no NVIDIA card"
    if "without CUDA" in run_yoke("plan", TINY, "--devices", "0").stderr:
        return "built without CUDA"
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and missing_gpu():
        pytest.skip(missing_gpu())
    for marker in ("large", "clients"):
        if item.get_closest_marker(marker) and marker not in item.config.getoption("markexpr"):
            pytest.skip(f"runs only with -m {marker}")


@pytest.fixture(scope="session", autouse=True)
def own_cache_folder(tmp_path_factory):
    """Keeps the experts' popularity out of the user's folder."""
    os.environ["CACHE_DIRECTORY"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module")
def server():
    """The tiny mixture of experts on one CPU rank."""
    with Server(TINY, *CPU, "--ranks", 1, "--context", 512) as running:
        yield running


@pytest.fixture(scope="session")
def proto(tmp_path_factory):
    """A Python client, generated from proto/ as docs/api.md says."""
    folder = tmp_path_factory.mktemp("client")
    outputs = [f"--python_out={folder}", f"--grpc_python_out={folder}"]
    command = [sys.executable, "-m", "grpc_tools.protoc", "-Iproto", *outputs]
    subprocess.run([*command, "inference.proto", "plan.proto"], cwd=ROOT, check=True)
    sys.path.insert(0, str(folder))
    messages = importlib.import_module("inference_pb2")
    services = importlib.import_module("inference_pb2_grpc")
    return SimpleNamespace(**vars(messages), InferenceStub=services.InferenceStub)


@pytest.fixture
def connect(proto):
    """Gives a server's gRPC client, with a `health` method for the standard health service."""
    grpc = importlib.import_module("grpc")
    channels = []

    def make_client(server):
        channels.append(grpc.insecure_channel(server.grpc, NO_PROXY))
        client = proto.InferenceStub(channels[-1])
        check = channels[-1].unary_unary("/grpc.health.v1.Health/Check")
        client.health = lambda: HEALTH[check(b"")]
        return client

    yield make_client
    for channel in channels:
        channel.close()


@pytest.fixture(scope="session")
def reciter(tmp_path_factory):
    """The path of a model that recites the scripts of families.py."""
    path = tmp_path_factory.mktemp("reciter") / "reciter.gguf"
    importlib.import_module("reciter").write_reciter(path, SCRIPTS)
    return path


@pytest.fixture(scope="module")
def serve_family(reciter, tmp_path_factory):
    """Gives a server with a template in a family's style, or with the family's published one."""

    @functools.cache
    def serve(family, published=False, model=reciter):
        if not published:
            template = tmp_path_factory.mktemp("template") / "chat.jinja"
            source = (ROOT / "tests/data/templates/families.jinja").read_bytes()
            template.write_bytes(b"{%% set family = '%s' %%}" % family.encode() + source)
        elif folder := os.environ.get("YOKE_PUBLIC_CASES"):
            template = f"{folder}/templates/{TEMPLATES[family]}.jinja"
            if not os.path.exists(template):
                pytest.skip(f"{template} is missing")
        else:
            pytest.skip("YOKE_PUBLIC_CASES is not set")
        return servers.enter_context(Server(model, *CPU, "--chat-template", template))

    with contextlib.ExitStack() as servers:
        yield serve
