"""The shapes of the large published models, whose heads the reference files lack.

YOKE_PEER may name a llama-server to compare with.
"""

import json
import os

import pytest
import requests
from harness import CPU, Server, run_yoke
from scoring import (
    EIGHT_BIT_ACTIVATIONS,
    assert_close,
    assert_replies_score_alike,
    decode,
    decode_in_one_request,
    score,
)
from servers import serving_peer
from synthetic import make_model, make_prompt

VOCABULARY = 8192
PROMPT = make_prompt(4400, 1, VOCABULARY)
FIRST_CHECKED = 4096
CONTEXT = ["--context", 4608]
SAMPLING = {"temperature": 1, "seed": 7}
TWO_CARDS = """\
\tGPU0\tGPU1\tCPU Affinity\tNUMA Affinity
GPU0\t X \t{link}\t0-15\t0
GPU1\t{link}\t X \t{second}
"""


SHAPES = ["flash-next", "deepseek-v4", "deepseek-v4.1", "glm-5.3-flash"]


@pytest.fixture(scope="module", params=SHAPES)
def model(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "four-layers.gguf"
    sizes = ["--layers", 4, "--vocabulary", VOCABULARY, "--table-rows", 20000]
    if request.param == "deepseek-v4.1":
        sizes += ["--experts", 96]  # All 384 would take 29 GB.
    make_model(path, "--shape", request.param, *sizes, "--loud")
    yield path
    path.unlink()


@pytest.fixture(scope="module")
def gpu(model):
    with Server(model, "--devices", "0", *CONTEXT) as server:
        yield server


@pytest.mark.gpu
def test_the_gpu_matches_the_cpu_beyond_4k_tokens(model, gpu):
    tokens, alone = decode(gpu, PROMPT, 100, **SAMPLING)
    scored = score(gpu, PROMPT + tokens)["token_logprobs"]
    shorts = [PROMPT[: 20 + 9 * i] for i in range(8)]
    together = decode_in_one_request(gpu, shorts, 16, **SAMPLING)
    with Server(model, *CPU, *CONTEXT) as cpu:
        expected = score(cpu, PROMPT + tokens)["token_logprobs"]
        wanted = [
            score(cpu, prompt + reply)["token_logprobs"][len(prompt) :]
            for prompt, (reply, _) in zip(shorts, together, strict=True)
        ]
    assert_close(scored[FIRST_CHECKED:], expected[FIRST_CHECKED:], EIGHT_BIT_ACTIVATIONS)
    assert_close(alone, expected[len(PROMPT) :], EIGHT_BIT_ACTIVATIONS)
    found = [logprob for _, logprobs in together for logprob in logprobs]
    assert_close(found, sum(wanted, []), EIGHT_BIT_ACTIVATIONS)


@pytest.mark.gpu
def test_drafting_through_a_small_cache_matches_beyond_4k_tokens(model, gpu):
    options = ["--devices", "0", "--expert-cache-slots", 30, "--speculate", "on"]
    with Server(model, *options, *CONTEXT) as drafting:
        # The penalty makes the reply repeat itself, so that the context gives guesses.
        reply = decode(drafting, PROMPT, 150, frequency_penalty=-2)
        assert int(drafting.status()["drafts"]["drafted_tokens"]) > 75
    assert_replies_score_alike(gpu, [PROMPT], [reply], EIGHT_BIT_ACTIVATIONS)


@pytest.mark.skipif("YOKE_PEER" not in os.environ, reason="YOKE_PEER is not set")
@pytest.mark.parametrize("model", [*SHAPES, "gpt-oss-120b", "qwen3.8-27b"], indirect=True)
@pytest.mark.parametrize(
    "devices",
    [pytest.param("0", marks=pytest.mark.gpu), pytest.param("cpu", marks=pytest.mark.large)],
)
def test_llama_cpp_agrees_beyond_4k_tokens(model, devices):
    layers = "0" if devices == "cpu" else "99"
    flags = ["-fa", "on", "-fit", "off", "-ngl", layers, "-c", "4608", "-np", "1"]
    body = {"prompt": PROMPT, "n_predict": 150, "n_probs": 1, "ignore_eos": True, **SAMPLING}
    body["logit_bias"] = [[byte, False] for byte in range(256)]  # It would hold those back.
    with serving_peer(os.environ["YOKE_PEER"], str(model), flags) as url:
        drawn = requests.post(url + "/completion", json=body).json()["completion_probabilities"]
    assert len(drawn) == body["n_predict"]
    with Server(model, "--devices", devices, *CONTEXT) as server:
        scored = score(server, PROMPT + [token["id"] for token in drawn])["token_logprobs"]
    expected = [token["logprob"] for token in drawn]
    assert_close(scored[len(PROMPT) :], expected, EIGHT_BIT_ACTIVATIONS)


def plan_full_size(folder, shape, topology, *options, parts=()):
    path = folder / "headers.gguf"
    make_model(path, "--shape", shape, "--table-rows", 20_000_096, "--headers-only", *parts)
    result = run_yoke("plan", path, "--json", "--topology", "/dev/stdin", *options, stdin=topology)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def assert_holds_every_expert(plan, vram_mib):
    assert len(plan["ranks"]) == 2 and plan["parked_states"] > 0
    for rank in plan["ranks"]:
        assert int(rank["memory"]["total_bytes"]) <= vram_mib << 20
        assert int(rank["memory"]["spilled_file_bytes"]) == 0


@pytest.mark.parametrize("parts", [[], ["--draft-head"]], ids=["plain", "with-head"])
def test_flash_next_fits_262k_tokens_in_two_22_gib_cards_and_48_gb_of_ram(tmp_path, parts):
    ram_mib = (48 * 10**9 >> 20) - 2048  # Less the usual reserve.
    topology = TWO_CARDS.format(link="NV2", second="0-15\t0")
    options = ["--gpu-mib", 22 * 1024, "--ram-mib", ram_mib, "--context", 262144]
    plan = plan_full_size(tmp_path, "flash-next", topology, *options, parts=parts)
    assert plan["context"] == 262144
    assert_holds_every_expert(plan, 22 * 1024)


def test_deepseek_fits_two_24_gib_cards_on_two_sockets(tmp_path):
    topology = TWO_CARDS.format(link="SYS", second="16-31\t1")
    options = ["--gpu-mib", 24 * 1024, "--ram-mib", 180 * 1024]
    plan = plan_full_size(tmp_path, "deepseek-v4", topology, *options)
    assert [rank["numa_node"] for rank in plan["ranks"]] == [0, 1] and plan["context"] >= 262144
    assert_holds_every_expert(plan, 24 * 1024)


def test_deepseek_takes_the_faster_split_rather_than_a_million_tokens(tmp_path):
    topology = TWO_CARDS.format(link="PHB", second="0-15\t0")
    plan = plan_full_size(tmp_path, "deepseek-v4", topology)
    assert (plan["context"], plan["split"], plan["notes"]) == (262144, "tensor", [])
