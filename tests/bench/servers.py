"""Starts and stops the servers that are measured."""

import contextlib
import json
import socket
import subprocess
import tempfile
import threading
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def is_healthy(url: str) -> bool:
    try:
        urllib.request.urlopen(url + "/health", timeout=5).close()
    except OSError:
        return False
    return True


@contextlib.contextmanager
def serving(command: list[str], url: str) -> Iterator[None]:
    with tempfile.TemporaryFile("w+") as log:
        server = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + 600
            while not is_healthy(url):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise SystemExit(f"{command[0]} did not start:\n{log.read()[-2000:]}")
                time.sleep(0.2)
            yield
        finally:
            server.terminate()
            server.wait()


@contextlib.contextmanager
def serving_yoke(
    program: Path, model: str, options: list[str], speculate: str = "off"
) -> Iterator[tuple[str, str]]:
    """Gives the URL and the gRPC address."""
    http, grpc = (f"127.0.0.1:{free_port()}" for _ in range(2))
    command = [str(program), "serve", model, "--http", http, "--grpc", grpc]
    with serving([*command, "--speculate", speculate, *options], f"http://{http}"):
        yield f"http://{http}", grpc


@contextlib.contextmanager
def serving_peer(program: str, model: str, options: list[str]) -> Iterator[str]:
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with serving([program, "-m", model, "--host", "127.0.0.1", "--port", str(port), *options], url):
        yield url


def plan_of(program: Path, model: str, options: list[str], stdin: str = "") -> Any:
    command = [str(program), "plan", model, "--json", *options]
    return json.loads(subprocess.check_output(command, input=stdin, text=True))


def vram_rate(program: Path, model: str) -> float:
    """The bytes a second that the planner measures for GPU 0."""
    figures = plan_of(program, model, ["--devices", "0"])["prediction"]["figures"]
    (rate,) = (figure["value"] for figure in figures if figure["name"].startswith("VRAM"))
    return float(rate)


def status_of(program: Path, address: str) -> Any:
    return json.loads(subprocess.check_output([program, "status", "--json", "--grpc", address]))


def vram_mib(kind: str = "used") -> int:
    query = ["nvidia-smi", "--id=0", f"--query-gpu=memory.{kind}", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(query))


def resident_mib() -> int:
    """Of all processes named yoke or yoke-worker."""
    sizes = subprocess.run(["ps", "-C", "yoke,yoke-worker", "-o", "rss="], capture_output=True)
    return sum(map(int, sizes.stdout.split())) // 1024


@contextlib.contextmanager
def watching_memory() -> Iterator[list[int]]:
    """Gives the most VRAM and RAM so far, in MiB."""
    most, done, before = [0, 0], threading.Event(), vram_mib()

    def watch() -> None:
        while not done.wait(0.25):
            most[:] = max(most[0], vram_mib() - before), max(most[1], resident_mib())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield most
    finally:
        done.set()
        watcher.join()
