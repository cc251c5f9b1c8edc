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
        env = {**os.environ, "PATH": path, "CUDA_HOME": str(tmp_path), "NCCL_ROOT": ""}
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
        ("570.86.16, 12.0", "12.4", "or install CUDA 12.8 or a later 12 from"),
    ],
)
def test_the_quick_start_never_settles_for_the_cpu(run_with, cards, release, reason):
    result = run_with(cards, release, "deploy/quickstart.sh")
    assert result.returncode == 1
    assert reason in result.stderr and "deploy/quickstart.sh --cpu" in result.stderr


def write_nccl(prefix, version, cuda):
    major, minor, patch = map(int, version.split("."))
    for name, text in {
        "include/nccl.h": f"#define NCCL_VERSION_CODE {major}{minor:02}{patch:02}\n",
        "lib/libnccl.so.2": f"\x7fELF\0NCCL version {version}+cuda{cuda}\0",
    }.items():
        (prefix / name).parent.mkdir(parents=True, exist_ok=True)
        (prefix / name).write_text(text)


def prepare(run_with, tmp_path, cards, release):
    """The packages that prepare_cuda installs, and its options for CMake."""
    script = f"""set -euo pipefail; source deploy/packages.sh; source deploy/cuda.sh
        CUDA_FOLDER={tmp_path}/pypi; SYSTEM_PREFIXES=()
        install_python_packages() {{
          echo "pip ${{2%%[=[]*}}"; local toolkit=$1/lib/python3/site-packages/nvidia/cu13
          mkdir -p $toolkit/bin; echo 'echo release 13.0,' >$toolkit/bin/nvcc
          chmod +x $toolkit/bin/*
        }}
        prepare_cuda; echo "${{cmake_options[*]}}" """
    result = run_with(cards, release, "bash", "-c", script)
    assert result.returncode == 0, result.stderr
    lines = result.stdout.splitlines()
    return [line[4:] for line in lines if line.startswith("pip ")], lines[-1]


@pytest.mark.parametrize(
    "cards, release",
    [
        ("550.54.14, 7.0\n550.54.14, 7.5", "12.4"),
        ("580.65.06, 7.0", "12.9"),
        ("570.86.16, 12.0", "12.8"),
        ("580.65.06, 12.0", "13.0"),
        ("580.65.06, 7.0\n580.65.06, 8.6", "13.0"),
    ],
)
def test_a_toolkit_that_suits_is_used(run_with, tmp_path, cards, release):
    installed, options = prepare(run_with, tmp_path, cards, release)
    assert installed == [f"nvidia-nccl-cu{release[:2]}"]
    assert f"-DYOKE_CUDA=ON -DNVCC={tmp_path}/bin/nvcc -DNCCL_ROOT={tmp_path}/pypi/" in options


@pytest.mark.parametrize(
    "cards, release",
    [
        ("580.65.06, 12.0", "12.4"),
        ("580.65.06, 12.0\n580.65.06, 8.6", "12.6"),
        ("580.65.06, 12.1", "12.8"),
        ("580.65.06, 8.6", "11.8"),
    ],
)
def test_a_toolkit_without_code_for_a_card_is_replaced(run_with, tmp_path, cards, release):
    installed, options = prepare(run_with, tmp_path, cards, release)
    assert installed == ["cuda-toolkit", "nvidia-nccl-cu13"]
    assert f"-DNVCC={tmp_path}/pypi/" in options


@pytest.mark.parametrize(
    "cards, release, nccl, suits",
    [
        ("580.65.06, 12.0", "13.0", ("2.28.9", "13.0"), True),
        ("580.65.06, 12.0", "13.0", ("2.27.7", "12.9"), True),
        ("580.65.06, 12.0", "13.0", ("2.25.1", "12.8"), False),
        ("580.65.06, 12.0", "13.0", ("2.27.7", "12.4"), False),
        ("580.65.06, 7.0", "12.9", ("2.28.9", "12.9"), True),
        ("580.65.06, 7.0", "12.9", ("2.28.9", "13.0"), False),
        ("570.86.16, 8.6", "12.8", ("2.28.9", "13.0"), False),
    ],
)
def test_nccl_is_kept_only_if_it_suits(run_with, tmp_path, cards, release, nccl, suits):
    write_nccl(tmp_path, *nccl)
    installed, options = prepare(run_with, tmp_path, cards, release)
    assert installed == ([] if suits else [f"nvidia-nccl-cu{release[:2]}"])
    assert options.endswith(f"-DNCCL_ROOT={tmp_path}") == suits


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


def test_the_build_refuses_a_toolkit_without_code_for_blackwell(run_with, tmp_path):
    result = run_with("580.1, 12.0", "12.4", "cmake", "-GNinja", "-B", tmp_path / "build")
    assert result.returncode == 1
    assert "need CUDA 12.8 or later" in " ".join(result.stderr.split())


@pytest.fixture
def nvcc():
    found = shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")
    return found or pytest.skip("no CUDA toolkit")


@pytest.fixture
def nvcc_for_blackwell(nvcc):
    if b"compute_120" not in subprocess.check_output([nvcc, "--list-gpu-arch"]):
        pytest.skip("the CUDA toolkit is older than 12.8")
    return nvcc


def test_the_build_refuses_an_nccl_that_fails_on_blackwell(nvcc_for_blackwell, tmp_path):
    write_nccl(tmp_path, "2.25.1", "12.8")
    options = [f"-DNVCC={nvcc_for_blackwell}", f"-DNCCL_ROOT={tmp_path}"]
    command = ["cmake", "-B", tmp_path / "build", "-DCMAKE_CUDA_ARCHITECTURES=120", *options]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "need NCCL 2.27 or later" in " ".join(result.stderr.split())


def test_bulk_copies_need_no_help_from_the_driver_on_an_rtx_50(nvcc_for_blackwell):
    """tests/gpu.sh checks all kernels, and for more cards."""
    env = {**os.environ, "NVCC": nvcc_for_blackwell, "TARGETS": "sm_120"}
    subprocess.run(["tests/cubins.sh", "kernels/cuda/gemm/gemv.cu"], cwd=ROOT, env=env, check=True)


def test_the_runtime_does_not_come_from_the_toolkit_that_has_nccl(nvcc, tmp_path):
    other = tmp_path / "other"
    for name in ("include/nccl.h", "lib64/libnccl.so", "lib64/libcudart_static.a"):
        (other / name).parent.mkdir(parents=True, exist_ok=True)
        (other / name).touch()
    options = ["-DYOKE_CUDA=ON", f"-DNVCC={nvcc}", f"-DNCCL_ROOT={other}"]
    subprocess.run(["cmake", "-S", ROOT, "-B", tmp_path / "build", *options], check=True)
    cache = (tmp_path / "build/CMakeCache.txt").read_text()
    assert f"NCCL_LIBRARY:FILEPATH={other}" in cache
    assert f"CUDART_LIBRARY:FILEPATH={other}" not in cache
