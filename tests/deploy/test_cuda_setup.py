"""What the quick start and the build do about cards, with stand-ins for NVIDIA's programs."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture
def run_with(tmp_path):
    """Runs a command on a machine with these `driver, capability` lines and this CUDA release."""

    def run(cards, release, *command):
        scripts = {
            "nvidia-smi": f"""case "$1" in
                -L) echo 'GPU 0: Stand-in' ;;
                *driver*) echo '{cards}' ;;
                *) echo '{cards}' | cut -d' ' -f2 ;;
                esac""",
            "nvcc": f"echo 'Cuda compilation tools, release {release}, V{release}.0'",
        }
        for name, script in scripts.items():
            program = tmp_path / "bin" / name
            program.parent.mkdir(exist_ok=True)
            program.write_text(f"#!/bin/sh\n{script}\n")
            program.chmod(0o755)
        path = f"{tmp_path}/bin:{os.environ['PATH']}"
        env = {**os.environ, "PATH": path, "CUDA_HOME": str(tmp_path)}
        return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)

    return run


@pytest.mark.parametrize(
    "cards, release, reason",
    [
        ("580.65.06, 6.1", "12.9", "7.0 (Volta) or later, and this card has 6.1"),
        ("580.65.06, 7.0", "13.0", "a Volta card needs CUDA 12"),
        ("470.82.01, 8.6", "12.9", "driver 470 is too old"),
        ("550.54.14, 8.6", "11.8", "CUDA 13 needs driver 580, and this is 550"),
        ("550.54.14, 8.6", "13.0", "CUDA 13 needs driver 580, and this is 550"),
    ],
)
def test_the_quick_start_never_settles_for_the_cpu(run_with, cards, release, reason):
    result = run_with(cards, release, "deploy/quickstart.sh")
    assert result.returncode == 1
    assert reason in result.stderr and "deploy/quickstart.sh --cpu" in result.stderr


@pytest.mark.parametrize(
    "cards, release, installed",
    [
        ("550.54.14, 7.0\n550.54.14, 7.5", "12.4", ["nvidia-nccl-cu12"]),
        ("580.65.06, 7.0", "12.9", ["nvidia-nccl-cu12"]),
        ("580.65.06, 12.0", "13.0", ["nvidia-nccl-cu13"]),
    ],
)
def test_a_toolkit_that_suits_is_used(run_with, tmp_path, cards, release, installed):
    script = """set -euo pipefail; source deploy/packages.sh; source deploy/cuda.sh
        has_nccl() { false; }; install_python_packages() { echo "pip ${2%==*}"; }
        prepare_cuda; echo "${cmake_options[*]}" """
    lines = run_with(cards, release, "bash", "-c", script).stdout.splitlines()
    assert [line[4:] for line in lines if line.startswith("pip ")] == installed
    assert f"-DYOKE_CUDA=ON -DNVCC={tmp_path}/bin/nvcc -DNCCL_ROOT=" in lines[-1]


@pytest.mark.parametrize(
    "cards, release, options",
    [
        ("580.1, 6.1", "12.9", []),
        ("580.1, 7.0", "13.0", []),
        ("580.1, 8.6", "13.0", ["-DCMAKE_CUDA_ARCHITECTURES=70-real;86"]),
    ],
)
def test_the_build_refuses_cards_it_cannot_serve(run_with, tmp_path, cards, release, options):
    result = run_with(cards, release, "cmake", "-GNinja", "-B", tmp_path / "build", *options)
    assert result.returncode == 1
    assert "(Turing) or later, or 7.0 (Volta) with CUDA 12" in " ".join(result.stderr.split())


def test_the_runtime_does_not_come_from_the_toolkit_that_has_nccl(tmp_path):
    nvcc = shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")
    if not nvcc:
        pytest.skip("no CUDA toolkit")
    other = tmp_path / "other"
    for name in ("include/nccl.h", "lib64/libnccl.so", "lib64/libcudart_static.a"):
        (other / name).parent.mkdir(parents=True, exist_ok=True)
        (other / name).touch()
    options = ["-DYOKE_CUDA=ON", f"-DNVCC={nvcc}", f"-DNCCL_ROOT={other}"]
    subprocess.run(["cmake", "-S", ROOT, "-B", tmp_path / "build", *options], check=True)
    cache = (tmp_path / "build/CMakeCache.txt").read_text()
    assert f"NCCL_LIBRARY:FILEPATH={other}" in cache
    assert f"CUDART_LIBRARY:FILEPATH={other}" not in cache
