"""`cmake --install`, the Debian package and the wait for the driver. systemd.sh tries the units."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def output(*command, **keywords):
    return subprocess.check_output(command, text=True, **keywords)


def check_installation(prefix):
    model = ROOT / "tests/data/reference/qwen3moe.gguf"
    options = ["--devices", "cpu", "--ranks", "2", "--prompt", "Hello", "--max-tokens", "8"]
    answer = output(prefix / "bin/yoke", "run", model, *options, cwd=prefix)
    assert answer == output(ROOT / "build/bin/yoke", "run", model, *options) and answer.strip()
    assert str(ROOT) not in output("ldd", prefix / "bin/yoke", prefix / "bin/yoke-worker")
    protos = prefix / "share/yoke/proto"
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", "-o", os.devnull]
    output(*protoc, *os.listdir(protos), cwd=protos)
    unit = (prefix / "lib/systemd/system/yoke@.service").read_text()
    assert "ExecStart=yoke serve --config /etc/yoke/%i.conf --instance %i\n" in unit
    assert "\nSystemCallFilter=@system-service\n" in unit
    unit = (prefix / "lib/systemd/system/yoke-join.service").read_text()
    assert "ExecStart=yoke join --config /etc/yoke/join.conf\n" in unit


def test_cmake_install(tmp_path):
    output("cmake", "--install", ROOT / "build", "--prefix", tmp_path)
    check_installation(tmp_path)


def test_the_package(tmp_path):
    output("cpack", "-B", tmp_path, cwd=ROOT / "build")
    (package,) = tmp_path.glob("yoke_*.deb")
    depends = output("dpkg-deb", "--field", package, "Depends")
    for library in ("libgrpc++", "libhwloc", "libnuma", "libprometheus-cpp-core", "libsystemd"):
        assert library in depends
    output("dpkg-deb", "--extract", package, tmp_path / "root")
    check_installation(tmp_path / "root/usr")


@pytest.fixture
def await_gpus(tmp_path):
    """Runs the script on a made-up machine, whose driver answers from the second try on."""
    card = tmp_path / "sys/bus/pci/devices/0000:17:00.0"
    for folder in (card, tmp_path / "dev", tmp_path / "bin"):
        folder.mkdir(parents=True)
    (card / "class").write_text("0x030200\n")
    scripts = {
        "nvidia-smi": f'[ -e "$0.asked" ] && touch {tmp_path}/dev/nvidiactl || ! touch "$0.asked"',
        "nvidia-modprobe": f"touch {tmp_path}/dev/nvidia-uvm",
    }
    for name, script in scripts.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "bin" / name).chmod(0o755)

    def run(vendor, settings, seconds):
        (card / "vendor").write_text(vendor)
        (tmp_path / "conf").write_text(settings)
        command = [ROOT / "deploy/systemd/await_gpus.sh", tmp_path / "conf", str(seconds), tmp_path]
        env = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
        status = subprocess.run(command, env=env, check=False).returncode
        return status, (tmp_path / "dev/nvidia-uvm").exists()

    return run


@pytest.mark.parametrize(
    "vendor, settings, seconds, outcome",
    [
        ("0x10de", "#devices = cpu", 5, (0, True)),
        ("0x10de", "", 0, (1, False)),
        ("0x10de", " devices = 'cpu'", 0, (0, False)),
        ("0x8086", "", 0, (0, False)),
    ],
    ids=["a late driver", "too late", "the CPU is asked for", "no card"],
)
def test_the_wait_for_the_driver(await_gpus, vendor, settings, seconds, outcome):
    assert await_gpus(vendor, settings, seconds) == outcome
