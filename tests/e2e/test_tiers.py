"""Experts outside the device. CPU ranks run the same cache as GPUs when they are given slots."""

import itertools
import json
import os
import re
import signal
import time

import pytest
from harness import CPU, REFERENCE, Server, environment, error_lines, run_yoke, wait_until
from scoring import (
    REFERENCE_LIMITS,
    WITH_STATE,
    assert_close,
    assert_decoding_matches,
    decode,
    score,
)

QUANT = REFERENCE / "qwen3moe-quant.gguf"
SIZES = ["--context", 1024, "--parallel", 8]
ALL_EXPERTS = {"qwen3moe": 16, "qwen3moe-quant": 48}
DEVICES = {
    "cpu1": [*CPU, "--ranks", 1],
    "cpu2": [*CPU, "--ranks", 2],
    "gpu1": ["--devices", "0"],
    "nccl2": ["--devices", "0,0"],
}
SPLITS = ["tensor", "layer", "expert"]
HEARTBEATS_SECONDS = 3
PROMPT = list(range(3, 153))


def on(devices, *values):
    marks = [pytest.mark.gpu] * ("cpu" not in devices)
    return pytest.param(devices, *values, marks=marks)


def cases():
    """Both models with every size on every path, while the splits take turns."""
    for devices in DEVICES:
        paths = ["cpu", "own", "borrowed"] + ["shared"] * devices.endswith("2")
        for (i, path), (j, size), (k, name) in itertools.product(
            *map(enumerate, [paths, ["few", "half", "all"], ALL_EXPERTS])
        ):
            yield on(
                devices, path, size, "layer" if path == "shared" else SPLITS[(i + j + k) % 3], name
            )
    for name, split in zip(WITH_STATE, [*SPLITS, "layer"], strict=True):
        for devices in ("cpu2", "nccl2"):
            yield on(devices, "shared" if split == "layer" else "borrowed", "few", split, name)


def fewest_held(model, options):
    """The experts, or parts of experts, of the rank that holds the fewest."""
    plan = json.loads(run_yoke("plan", model, "--json", *options).stdout)
    shares = [[layer["experts"] for layer in rank["layers"]] for rank in plan["ranks"]]
    return min(sum(ids["end"] - ids["begin"] for ids in rank) for rank in shares)


def traffic(server):
    counts = server.status()["experts"]["traffic"]
    return {name.removesuffix("_bytes"): int(count) for name, count in counts.items()}


@pytest.mark.parametrize("devices, path, size, split, name", list(cases()))
def test_reference_models(devices, path, size, split, name):
    expected = json.loads((REFERENCE / f"{name}.json").read_text())
    model = REFERENCE / f"{name}.gguf"
    options = [*DEVICES[devices], *SIZES, "--split", split, "--prompt-path", path]
    options += ["--expert-cache-slots"]
    slots = {"few": 3, "all": ALL_EXPERTS.get(name)}.get(size) or fewest_held(
        model, [*options, 3]
    ) // 2
    batches = [[199], [60, 70, 80], range(5, 199, 25), *([n] for n in range(10, 199, 40))]
    with Server(model, *options, slots) as server:
        scores = score(server, expected["tokens"])["token_logprobs"][1:]
        server.await_log(f"request 1: 199 prompt tokens by the {path} path")
        assert server.status()["experts"]["last_path"] == f"PROMPT_PATH_{path.upper()}"
        assert_decoding_matches(server, expected, batches, REFERENCE_LIMITS[name])
        counts = traffic(server)
    assert_close(scores, expected["next_logprob"], REFERENCE_LIMITS[name])
    assert counts["vram"] > 0 and (size == "all" or counts["hot"] > 0)


@pytest.mark.parametrize("devices", [on(devices) for devices in DEVICES])
def test_exact_results_do_not_depend_on_the_caches(devices):
    def answers(server):
        prompts = [PROMPT, PROMPT[:3], PROMPT[:20]]
        return [score(server, PROMPT), *(decode(server, prompt, 6) for prompt in prompts)]

    options = [*DEVICES[devices], "--split", "layer", "--context", 512, "--exact"]
    with Server(QUANT, *options, "--expert-cache-slots", 1) as server:
        cold = answers(server)
        decode(server, PROMPT[::-1], 12)
        assert answers(server) == cold
    with Server(QUANT, *options, "--expert-cache-slots", 40) as server:
        assert answers(server) == cold


@pytest.mark.parametrize("devices", [on("cpu2"), on("nccl2")])
def test_two_ranks_change_path_between_requests(devices):
    expected = json.loads((REFERENCE / "qwen3moe-quant.json").read_text())
    options = ["--split", "layer", "--expert-cache-slots", 6]
    with Server(QUANT, *DEVICES[devices], *SIZES, *options) as server:
        # Measured times pick the paths, so the number of prompts before a change varies.
        for number, length in enumerate([6, 200, 2, 24, 100, 12, 50] * 30, 1):
            score(server, expected["tokens"][:length])
            server.await_log(f"request {number}: ")
            paths = set(re.findall(r"by the (\w+) path", server.log))
            if number >= 7 and len(paths) > 1:
                break
        assert len(paths) > 1
        scores = score(server, expected["tokens"])["token_logprobs"][1:]
    assert_close(scores, expected["next_logprob"], REFERENCE_LIMITS["qwen3moe-quant"])


def least_ram_mib(*options):
    refusal = run_yoke("plan", QUANT, *options, "--ram-mib", 1).stderr
    return int(re.search(r"with --ram-mib (\d+)", refusal)[1])


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_tail_in_the_file_changes_no_result(ranks):
    options = [*CPU, "--ranks", ranks, "--split", "tensor", "--context", 256, "--parallel", 1]
    with Server(QUANT, *options) as server:
        expected = decode(server, PROMPT, 20)
    with Server(QUANT, *options, "--ram-mib", least_ram_mib(*options) + 1) as server:
        assert decode(server, PROMPT, 20) == expected
        counts = traffic(server)
        text = run_yoke("status", "--grpc", server.grpc).stdout
        assert "read from the file" in server.log
    assert counts["hot"] > 0 and counts["file"] > 0
    assert re.search(r"rank 0's hot pool: \d MiB", text) and "hit rate" in text


@pytest.mark.parametrize("split", SPLITS)
def test_exact_results_do_not_depend_on_the_tiers(split):
    options = [*DEVICES["cpu2"], "--split", split, "--context", 256, "--exact"]
    options += ["--expert-cache-slots", 3]
    with Server(QUANT, *options) as server:
        expected = decode(server, PROMPT, 6)
    with Server(QUANT, *options, "--ram-mib", least_ram_mib(*options)) as server:
        assert [decode(server, PROMPT, 6) for _ in range(2)] == [expected] * 2
        assert traffic(server)["file"] > 0
        assert "the last prompt ran by the " in run_yoke("status", "--grpc", server.grpc).stdout


def test_an_expert_of_the_file_that_recurs_gets_a_slot():
    options = [*CPU, "--context", 128, "--parallel", 1, "--expert-cache-slots", 48]
    with Server(QUANT, *options, "--ram-mib", least_ram_mib(*options) + 1) as server:
        read = [0]
        for _ in range(5):
            decode(server, [77], 1)
            read.append(traffic(server)["file"])
    assert 0 <= read[5] - read[4] < read[1]


class TestPopularity:
    @pytest.fixture
    def serve(self, tmp_path):
        options = [*CPU, *SIZES, "--expert-cache-slots", 24, "--prompt-path", "cpu"]
        return lambda: Server(QUANT, *options, env=environment(CACHE_DIRECTORY=str(tmp_path)))

    @staticmethod
    def hit_rate(server):
        decode(server, [77], 1)
        return server.status()["experts"]["hit_rate"]

    def learn(self, serve, folder):
        with serve() as server:
            assert self.hit_rate(server) < 0.9
            (path,) = wait_until(lambda: list(folder.glob("*.popularity")))
        return path

    def test_a_restart_is_warm(self, serve, tmp_path):
        assert self.learn(serve, tmp_path).read_text().startswith("yoke-popularity 1 6 8\n")
        with serve() as server:
            assert self.hit_rate(server) == 1 and "warning" not in server.log

    def test_new_workers_are_warm_and_their_counts_add_up(self, serve, tmp_path):
        def total():
            (path,) = tmp_path.glob("*.popularity")
            return int(path.read_text().split()[-1])

        with serve() as server:
            assert self.hit_rate(server) < 0.9
            wait_until(lambda: list(tmp_path.glob("*.popularity")))
            once, missed = total(), traffic(server)["hot"]
            os.kill(server.workers()[0], signal.SIGKILL)
            server.await_log("requests resume")
            decode(server, [77], 1)
            assert traffic(server)["hot"] == missed
            time.sleep(HEARTBEATS_SECONDS)
        assert total() == 2 * once > 0

    @pytest.mark.parametrize("damage", ["cut", "digit", "noise"])
    def test_a_damaged_file_is_ignored_with_a_warning(self, serve, tmp_path, damage):
        path = self.learn(serve, tmp_path)
        data = path.read_bytes()
        damaged = {
            "cut": data[:40],
            "digit": data.replace(b" 0 ", b" 9 ", 1),
            "noise": b"\xff" * 999,
        }
        path.write_bytes(damaged[damage])
        with serve() as server:
            assert self.hit_rate(server) < 0.9 and f"{path} is damaged" in server.log

    def test_a_later_version_is_left_alone(self, serve, tmp_path):
        path = self.learn(serve, tmp_path)
        path.write_text("yoke-popularity 2 something new")
        with serve() as server:
            assert self.hit_rate(server) < 0.9 and "from a later Yoke" in server.log
        assert path.read_text() == "yoke-popularity 2 something new"


@pytest.mark.parametrize(
    "options, message",
    [
        (["--cold-node", 99], "--cold-node is 99, but the NUMA nodes are"),
        (["--cold-node", "warm"], "warm is not supported"),
        (["--prompt-path", "shared", "--expert-cache-slots", 2], "needs the layer split"),
        (["--prompt-path", "cpu", "--exact"], "cannot be cpu"),
    ],
)
def test_impossible_options(options, message):
    result = run_yoke("plan", QUANT, *CPU, *options)
    (error,) = error_lines(result.stderr)
    assert result.returncode != 0 and message in error
