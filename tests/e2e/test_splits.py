"""The reference models under every split and number of ranks that their shapes allow.

NCCL ranks that share a card take turns on it, and an exchange among four takes tens of
milliseconds. So each case runs few steps, and three or more run one model for each split.
"""

import functools
import json

import pytest
from harness import CPU, REFERENCE, Server, error_lines, run_yoke
from scoring import (
    EIGHT_BIT_ACTIVATIONS,
    EIGHT_BIT_NEAR_TIES,
    F16_CACHE,
    IDENTICAL,
    REFERENCE_LIMITS,
    WITH_STATE,
    assert_close,
    assert_decoding_matches,
    assert_replies_follow,
    assert_replies_score_alike,
    decode,
    decode_in_one_request,
    score,
)

LAYERS = {"llama": 2, "qwen3moe": 2, "qwen3moe-quant": 6} | dict.fromkeys(WITH_STATE, 4)
EXPERTS = dict.fromkeys(REFERENCE_LIMITS, 8) | {"llama": 0, "deepseek4": 16}
CPU_RANKS = {"qwen3moe-quant": range(1, 9)} | dict.fromkeys(WITH_STATE, (2, 4))
SIZES = ["--context", 1024, "--parallel", 4]


def is_possible(name, split, ranks):
    return ranks <= {"tensor": ranks, "layer": LAYERS[name], "expert": EXPERTS[name]}[split]


ON_CPUS = [
    (name, split, ranks)
    for name in REFERENCE_LIMITS
    for split in ("tensor", "layer", "expert")
    for ranks in CPU_RANKS.get(name, (1, 2, 3, 4, 8))
]
ON_NCCL = [
    ("qwen3moe-quant", "tensor", 2),
    ("llama", "tensor", 3),
    ("qwen3moe", "tensor", 4),
    ("llama", "layer", 2),
    ("qwen3moe-quant", "layer", 3),
    ("qwen3moe-quant", "layer", 4),
    ("qwen3moe-quant", "expert", 2),
    ("qwen3moe", "expert", 3),
    ("qwen3moe", "expert", 4),
    *((name, split, 2) for name in WITH_STATE for split in ("tensor", "layer", "expert")),
]


@pytest.fixture(scope="module")
def judge_of():
    """Gives a model's server on one CPU rank."""
    judges = {}

    def get(model):
        if model not in judges:
            judges[model] = Server(model, *CPU, "--ranks", 1, *SIZES)
        return judges[model]

    yield get
    for judge in judges.values():
        judge.__exit__()


@pytest.fixture(scope="module")
def floats_of(tmp_path_factory):
    """Gives a copy of a quantised model that runs with float activations."""
    from gguf_floats import widened  # The GPU tests run without its packages.

    @functools.cache
    def get(name):
        path = tmp_path_factory.mktemp("floats") / f"{name}.gguf"
        path.write_bytes(widened((REFERENCE / path.name).read_bytes()))
        return path

    return get


def check_split(judge_of, name, split, ranks, devices, in_floats=None):
    model = in_floats or REFERENCE / f"{name}.gguf"
    limits = F16_CACHE if in_floats else REFERENCE_LIMITS[name]
    expected = json.loads((REFERENCE / f"{name}.json").read_text())
    tokens, greedy = expected["tokens"], expected["greedy"]
    # The long prompt is cut into chunks for a pipeline, and the second crosses into a new page.
    prompts = [tokens[50:] + 3 * tokens, tokens[1:61], tokens[2:3], tokens[3:20]]
    is_exact = "cpu" in devices or name == "llama"
    has_near_ties = is_exact and limits is EIGHT_BIT_ACTIVATIONS
    count = 40 if is_exact and REFERENCE_LIMITS[name] is EIGHT_BIT_ACTIVATIONS else 8
    batches = [[199], *(range(first, 199, 50) for first in range(0, 50, 7))]
    with Server(model, *devices, "--split", split, *SIZES) as server:
        assert len(server.workers()) == ranks
        scores = score(server, tokens)["token_logprobs"][1:]
        alone = decode(server, greedy["prompt"], 4)
        together = decode_in_one_request(server, prompts, count)
        assert_decoding_matches(server, expected, batches, limits)
        assert "failed their test" not in server.log
        assert "direct all-reduce" not in server.log
        if has_near_ties:
            assert_replies_score_alike(server, prompts, together, IDENTICAL)
    assert_close(scores, expected["next_logprob"], limits)
    agree = assert_replies_score_alike if is_exact else assert_replies_follow
    between_splits = EIGHT_BIT_NEAR_TIES if has_near_ties else limits
    agree(judge_of(model), [greedy["prompt"], *prompts], [alone, *together], between_splits)
    if limits is F16_CACHE:
        assert alone[0] == greedy["tokens"][:4]


@pytest.mark.parametrize(("name", "split", "ranks"), [c for c in ON_CPUS if is_possible(*c)])
def test_cpu_ranks(judge_of, name, split, ranks):
    check_split(judge_of, name, split, ranks, [*CPU, "--ranks", ranks])


@pytest.mark.parametrize(
    ("name", "split", "ranks"),
    [c for c in ON_CPUS if is_possible(*c) and REFERENCE_LIMITS[c[0]] is EIGHT_BIT_ACTIVATIONS],
)
def test_cpu_ranks_with_float_activations(judge_of, floats_of, name, split, ranks):
    """Bounds the error at every position, which near ties rule out for 8-bit activations."""
    check_split(judge_of, name, split, ranks, [*CPU, "--ranks", ranks], floats_of(name))


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "split", "ranks"), ON_NCCL)
def test_nccl_ranks(judge_of, name, split, ranks):
    check_split(judge_of, name, split, ranks, ["--devices", ",".join("0" * ranks)])


@pytest.mark.parametrize(("name", "split", "ranks"), [c for c in ON_CPUS if not is_possible(*c)])
def test_an_impossible_split_is_refused_with_the_numbers(name, split, ranks):
    result = run_yoke("plan", REFERENCE / f"{name}.gguf", *CPU, "--ranks", ranks, "--split", split)
    assert result.returncode != 0
    (error,) = error_lines(result.stderr)
    has = f"{LAYERS[name]} layers" if split == "layer" else f"{EXPERTS[name]} experts"
    assert f"{ranks} ranks" in error and f"the model has {has}" in error
