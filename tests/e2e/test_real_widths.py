"""Four layers of the benchmark model take the kernels that are timed, and match the CPU's."""

import pytest
from harness import CPU, Server
from scoring import (
    EIGHT_BIT_ACTIVATIONS,
    assert_close,
    assert_replies_score_alike,
    decode,
    decode_in_one_request,
    decode_together,
    score,
)
from synthetic import make_model, make_prompt

pytestmark = pytest.mark.gpu

CONTEXT = ["--context", 4096]
SAMPLING = {"temperature": 1, "top_k": 40, "seed": 7}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "four-layers.gguf"
    make_model(path, "--layers", 4)
    yield path
    path.unlink()


@pytest.fixture(scope="module")
def cpu(model):
    with Server(model, *CPU, *CONTEXT) as server:
        yield server


@pytest.fixture(scope="module")
def gpu(model):
    with Server(model, "--devices", "0", *CONTEXT) as server:
        yield server


def test_one_stream(cpu, gpu):
    prompt = make_prompt(32, seed=1)
    reply = decode(gpu, prompt, 200, **SAMPLING)
    assert_replies_score_alike(cpu, [prompt], [reply], EIGHT_BIT_ACTIVATIONS)


def test_sixteen_streams(cpu, gpu):
    prompts = [make_prompt(20 + 5 * i, seed=i) for i in range(16)]
    # One request, so that all sixteen are sure to decode in the same steps.
    replies = decode_in_one_request(gpu, prompts, 48, **SAMPLING)
    assert_replies_score_alike(cpu, prompts, replies, EIGHT_BIT_ACTIVATIONS)


def test_a_long_prompt_and_decoding_after_it(cpu, gpu):
    prompt = make_prompt(2003, seed=2)
    tokens, decoded = decode(gpu, prompt, 64, **SAMPLING)
    expected = score(cpu, prompt + tokens)["token_logprobs"]
    scored = score(gpu, prompt)["token_logprobs"]
    assert_close(scored[1:], expected[1 : len(prompt)], EIGHT_BIT_ACTIVATIONS)
    assert_close(decoded, expected[len(prompt) :], EIGHT_BIT_ACTIVATIONS)


@pytest.mark.parametrize("path", ["cpu", "own", "borrowed"])
def test_a_small_cache_with_a_tail_in_the_file(cpu, model, path):
    prompts = [make_prompt(1100, seed=6), make_prompt(21, seed=7), make_prompt(70, seed=8)]
    limits = ["--vram-mib", 1600, "--ram-mib", 1200, "--prompt-path", path]
    with Server(model, "--devices", "0", *limits, *CONTEXT) as server:
        replies = [decode(server, prompts[0], 100, **SAMPLING)]
        replies += decode_together(server, prompts[1:], 40, **SAMPLING)
        traffic = server.status()["experts"]["traffic"]
    assert all(int(traffic[f"{tier}_bytes"]) > 0 for tier in ("vram", "hot", "file", "pcie"))
    assert_replies_score_alike(cpu, prompts, replies, EIGHT_BIT_ACTIVATIONS)


@pytest.mark.parametrize("split", ["tensor", "layer", "expert"])
def test_two_nccl_ranks(cpu, model, split):
    prompts = [make_prompt(150, seed=3), make_prompt(21, seed=4), make_prompt(70, seed=5)]
    with Server(model, "--devices", "0,0", "--split", split, "--parallel", 2, *CONTEXT) as server:
        replies = [decode(server, prompts[0], 24, **SAMPLING)]
        replies += decode_together(server, prompts[1:], 16, **SAMPLING)
    assert_replies_score_alike(cpu, prompts, replies, EIGHT_BIT_ACTIVATIONS)
