"""doctor, plans for other machines, and instances that share one."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from harness import (
    CPU,
    TINY,
    YOKE,
    Process,
    Server,
    environment,
    error_lines,
    free_instance,
    run_yoke,
    wait_until,
)

MATRIX = """\
\tGPU0\tGPU1\tGPU2\tCPU Affinity\tNUMA Affinity
GPU0\t X \tSYS\tSYS\t0-7\t0
GPU1\tSYS\t X \tPHB\t8-15\t1
GPU2\tSYS\tPHB\t X \t8-15\t1
"""


def plan_of(*options, **keywords):
    result = run_yoke("plan", TINY, "--json", *options, **keywords)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def plan_pasted(text, *options):
    return plan_of("--topology", "/dev/stdin", *options, stdin=text)


def seats(plan):
    return [(rank["gpu"], rank["numa_node"], rank["cpus"]) for rank in plan["ranks"]]


def measured(plan):
    return {figure["name"] for figure in plan["prediction"]["figures"] if figure["measured"]}


def test_a_pasted_matrix():
    plan = plan_pasted(MATRIX)
    assert seats(plan) == [(1, 1, "8-11"), (2, 1, "12-15")] and not measured(plan)
    assert seats(plan_pasted(MATRIX, "--subset", 2)) == [(0, 0, "0-7"), (1, 1, "8-15")]
    assert len(plan_pasted(MATRIX, "--ranks", 3)["ranks"]) == 3
    text = run_yoke(
        "plan", TINY, "--topology", "/dev/stdin", "--gpu-mib", 8000, stdin=MATRIX
    ).stdout
    assert "GPU 2: 8000 MiB free (assumed)  <- rank 1" in text and "linked by PHB" in text


def test_a_pasted_machines_sizes():
    pasted = ["plan", TINY, "--topology", "/dev/stdin", "--gpu-mib"]
    text = run_yoke(*pasted, "8000,12000,16000", "--ram-mib", 400000, stdin=MATRIX).stdout
    sizes = re.findall(r"(GPU \d|node \d): .*?(\d+) MiB free", text)
    assert dict(sizes) == {
        "GPU 0": "8000",
        "GPU 1": "12000",
        "GPU 2": "16000",
        "node 0": "200000",
        "node 1": "200000",
    }
    ranks = plan_pasted(MATRIX, "--ram-mib", 400000)["ranks"]
    assert sum(int(rank["ram_share_bytes"]) for rank in ranks) == 200000 << 20
    refusal = run_yoke(*pasted, "8000,12000", stdin=MATRIX)
    assert refusal.returncode == 1 and "2 sizes, but the number of GPUs is 3" in refusal.stderr


def test_bench_compares_the_splits():
    cases = ["--prefill", "64,4096", "--streams", 2, "--tokens", 8, "--runs", 1]
    result = run_yoke("bench", TINY, *CPU, "--splits", "--context", 256, *cases)
    assert result.returncode == 0, result.stderr
    both = r"[\d.]+ \([\d.]+\)"
    row = rf"^\| (\w+) .*? \| {both} \| {both} \| needs --context 4097 \| [\d.]+ \|$"
    assert re.findall(row, result.stdout, re.M) == ["one", "tensor", "layer", "expert"]
    assert result.stdout.count("(auto) |") == 1
    loaded = re.findall(r"plan: (\w+) split.*\n((?: +rank .*\n)+)", result.stdout)
    assert [(split, ranks.count("\n")) for split, ranks in loaded] == [
        ("tensor", 1),
        ("tensor", 2),
        ("layer", 2),
        ("expert", 2),
    ]


def test_bench_names_a_split_that_cannot_run():
    layers = len(plan_of(*CPU)["ranks"][0]["layers"])
    cases = ["--prefill", "none", "--streams", "none", "--tokens", 2, "--runs", 1]
    result = run_yoke("bench", TINY, *CPU, "--splits", "--ranks", layers + 1, *cases)
    assert result.returncode == 0, result.stderr
    assert "failed: --split layer needs a layer for each" in result.stdout
    assert "| tensor on" in result.stdout and "| layer on" not in result.stdout


@pytest.mark.parametrize(
    "options, reason",
    [
        (["--topology", "/absent"], "cannot read /absent"),
        (["--topology", TINY], "is not a dump"),
        (["--topology", "/"], "cannot read /"),
        (["--gpu-mib", 8000], "--topology"),
        ([*CPU, "--subset", 2], "CPU ranks have no subsets"),
    ],
)
def test_bad_machines(options, reason):
    result = run_yoke("plan", TINY, *options)
    (error,) = error_lines(result.stderr)
    assert result.returncode != 0 and reason in error


def test_rates_are_measured_at_the_start():
    assert {"RAM of rank 1", "sum latency"} <= measured(plan_of(*CPU, "--ranks", 2))
    with Server(TINY, *CPU, "--ranks", "auto") as server:
        assert "predicted from measured and assumed rates" in server.log
        assert len(server.workers()) == len(server.status()["plan"]["ranks"])


def test_a_dump_replays_this_machine(tmp_path):
    dump = tmp_path / "machine.json"
    result = run_yoke("doctor", *CPU, "--dump", dump)
    assert result.returncode == 0 and re.search(r"ok +CPU: measured RAM at", result.stdout)
    assert json.loads(dump.read_text())["version"] == 1
    replayed = plan_of(*CPU, "--topology", dump)
    assert seats(replayed) == seats(plan_of(*CPU)) and "RAM of rank 0" in measured(replayed)
    failure = run_yoke("doctor", *CPU, "--dump", tmp_path / "absent/machine.json")
    assert failure.returncode == 1 and "cannot write" in failure.stderr


@pytest.fixture
def four_gpus(tmp_path):
    """The stand-in NVML, an invented processor, and workers that note their seats and wait.

    Gives a server's keywords, and a function that gives each worker's GPU and cores.
    """
    (tmp_path / "libnvidia-ml.so.1").symlink_to(YOKE.parents[1] / "tests/libstand_in_nvml.so")
    program = shutil.copy(YOKE, tmp_path)
    worker = tmp_path / "yoke-worker"
    worker.write_text(
        '#!/bin/sh\necho "${CUDA_VISIBLE_DEVICES%%,*} $3" >>"$0.log"\nexec sleep 60\n'
    )
    worker.chmod(0o700)
    env = environment(LD_LIBRARY_PATH=str(tmp_path), STAND_IN_NVML_CASE="alike")
    env["HWLOC_SYNTHETIC"] = "numa:1 core:16 pu:1"
    env.pop("CUDA_VISIBLE_DEVICES", None)
    if "without CUDA" in run_yoke("plan", TINY, "--devices", "9", env=env).stderr:
        pytest.skip("built without CUDA")
    log = tmp_path / "yoke-worker.log"
    log.touch()

    def await_seats():
        wait_until(lambda: len(log.read_text().splitlines()) == 4)
        return zip(*map(str.split, log.read_text().splitlines()), strict=True)

    return {"ready": False, "env": env, "program": program}, await_seats


def test_servers_that_start_together_take_different_pairs(four_gpus):
    start, await_seats = four_gpus
    with Server(TINY, **start), Server(TINY, **start):
        uuids, _ = await_seats()
    assert len(set(uuids)) == 4 and {uuid[-1] for uuid in uuids[:2]} in ({"0", "2"}, {"1", "3"})


def test_instances_that_start_together_share_nothing(four_gpus):
    """Each takes half of the free RAM, of which the last one leaves a reserve of up to 2 GiB."""
    start, await_seats = four_gpus
    command = ["serve", TINY, "--split", "tensor", "--instance"]  # So that nothing is measured.
    keywords = {"env": start["env"], "program": start["program"]}
    report = run_yoke("doctor", *CPU, "--json", env=environment(CUDA_VISIBLE_DEVICES=""))
    free_mib = int(json.loads(report.stdout)["topology"]["free_ram_bytes"]) / 2**20
    number = free_instance()
    with (
        Process(*command, number, **keywords) as first,
        Process(*command, number + 1, **keywords) as second,
    ):
        uuids, cores = await_seats()
        ports = [
            yoke.await_log(r"listening on \S+:(\d+) and gRPC \S+:(\d+)").groups()
            for yoke in (first, second)
        ]
        budgets = [int(yoke.await_log(r"share of RAM is (\d+) MiB")[1]) for yoke in (first, second)]
    assert len(set(uuids)) == 4 and sorted(cores) == ["0-3", "12-15", "4-7", "8-11"]
    assert ports == [(str(8080 + n), str(50051 + n)) for n in (number, number + 1)]
    # The margin is for what other programs take and give back meanwhile.
    assert free_mib / 4 < min(budgets) <= max(budgets) < free_mib * 0.6
    assert sum(budgets) < free_mib * 1.05


@pytest.mark.gpu
def test_the_real_gpu_is_found_and_passes():
    query = ["nvidia-smi", "--id=0", "--query-gpu=uuid,compute_cap", "--format=csv,noheader"]
    uuid, capability = subprocess.check_output(query, text=True).strip().split(", ")
    result = run_yoke("doctor", "--devices", "0,0", "--json")
    assert result.returncode == 0, result.stdout
    report = json.loads(result.stdout)
    gpu = report["topology"]["gpus"][0]
    assert (gpu["uuid"], gpu["compute_capability"]) == (uuid, int(capability.replace(".", "")))
    assert report["rates"]["exchanges"][0]["gpus"] == [0, 0]
    free_bytes = int(report["rates"]["exchanges"][0]["free_vram_bytes"]["0"])
    assert 0 < free_bytes < int(gpu["free_bytes"]) - 2 * 100 * 2**20  # Two contexts, at least.
    plan = plan_of("--devices", "0")
    assert plan["ranks"][0]["gpu_uuid"] == uuid
    figures = {figure["name"]: figure["value"] for figure in plan["prediction"]["figures"]}
    assert 0 < figures["VRAM of rank 0"] <= gpu["peak_vram_bytes_per_second"]


def test_published_matrices():
    """YOKE_TOPOLOGIES is a folder with matrices, and their best pairs and nodes in cases.json."""
    if "YOKE_TOPOLOGIES" not in os.environ:
        pytest.skip("YOKE_TOPOLOGIES is not set")
    folder = Path(os.environ["YOKE_TOPOLOGIES"])
    for case in json.loads((folder / "cases.json").read_text()):
        text = (folder / case["file"]).read_text()
        plan = plan_pasted(text)
        gpus = sorted(rank["gpu"] for rank in plan["ranks"])
        assert gpus in (case["best_pairs"] or [[0]]), case["file"]
        for gpu, node, _ in seats(plan) if case["numa"] else []:
            assert node == case["numa"][gpu], case["file"]
        for pasted in (
            text.replace("\n", "\r\n"),
            "$ nvidia-smi topo -m\n" + text,
            f"```\n{text}```",
        ):
            assert plan_pasted(pasted) == plan, case["file"]
