"""The reference models against Transformers' values. test_splits.py has more kinds of rank."""

import json
from types import SimpleNamespace

import pytest
from harness import CPU, REFERENCE, Server
from scoring import (
    F16_CACHE,
    REFERENCE_LIMITS,
    REFERENCE_VOCABULARY,
    WITH_STATE,
    assert_close,
    assert_decoding_matches,
    assert_replies_follow,
    assert_replies_score_alike,
    decode,
    decode_together,
    score,
)

RANKS = {
    "cpu1": [*CPU, "--ranks", 1],
    "cpu2": [*CPU, "--ranks", 2],
    "gpu1": ["--devices", "0"],
    "nccl2": ["--devices", "0,0", "--split", "tensor", "--exchange", "nccl"],
    "direct2": ["--devices", "0,0", "--split", "tensor"],
}
CASES = [
    pytest.param(
        (name, ranks), id=f"{name}-{ranks}", marks=[pytest.mark.gpu] * ("cpu" not in ranks)
    )
    for name in REFERENCE_LIMITS
    for ranks in RANKS
    if name not in WITH_STATE or ranks.endswith("1")
]


@pytest.fixture(scope="module", params=CASES)
def case(request):
    name, ranks = request.param
    expected = json.loads((REFERENCE / f"{name}.json").read_text())
    sizes = ["--context", 1024, "--conversation-cache-mib", 256]
    with Server(REFERENCE / f"{name}.gguf", *RANKS[ranks], *sizes) as server:
        assert len(server.workers()) == int(ranks[-1])
        assert "direct all-reduce" not in server.log
        limits = REFERENCE_LIMITS[name]
        agree = (
            assert_replies_score_alike
            if "cpu" in ranks or name == "llama"
            else assert_replies_follow
        )
        yield SimpleNamespace(
            server=server, limits=limits, cpu="cpu" in ranks, agree=agree, **expected
        )


def test_log_probabilities(case):
    names = score(case.server, list(range(REFERENCE_VOCABULARY)))["tokens"]
    assert len(set(names)) == REFERENCE_VOCABULARY
    # The appended token only makes the server report what follows the last real one.
    scores = score(case.server, [*case.tokens, 0], top=20)
    actual, expected = scores["token_logprobs"][1:-1], list(case.next_logprob)
    for found, wanted in zip(scores["top_logprobs"][1:], case.top, strict=True):
        actual += [found[names[token]] for token, _ in wanted]
        expected += [logprob for _, logprob in wanted]
    assert_close(actual, expected, case.limits)


def test_greedy_tokens(case):
    prompt, wanted, margins = (case.greedy[key] for key in ("prompt", "tokens", "margins"))
    if case.limits is F16_CACHE:
        assert decode(case.server, prompt, len(wanted))[0] == wanted
        return
    # Rounding may swap near ties, so feed the expected tokens. The best token and the second may
    # each be off by the limit.
    scores = score(case.server, prompt + wanted, top=2)
    found = []
    for position in range(len(prompt), len(prompt) + len(wanted)):
        logprob, top = scores["token_logprobs"][position], scores["top_logprobs"][position]
        best, second = top.values()
        found.append(logprob - (second if logprob == best else best))
    twice = {**case.limits, "mean": 2 * case.limits["mean"], "limit": 2 * case.limits["limit"]}
    assert_close(found, margins, twice)


@pytest.mark.parametrize("rows", [1, 3, 16])
def test_decode_steps_match(case, rows):
    batches = [range(first, min(first + rows, 200)) for first in range(0, 200, rows)]
    assert_decoding_matches(case.server, vars(case), batches, case.limits)


def test_decoding_agrees_with_prompt_processing(case):
    # Each reply crosses into a second page.
    prompts = [case.tokens[start : start + 40] for start in range(0, 160, 20)]
    replies = [decode(case.server, prompt, 64, temperature=1, seed=1) for prompt in prompts]
    case.agree(case.server, prompts, replies, case.limits)


def test_a_batch_agrees_with_requests_alone(case):
    prompts = [case.tokens[start : 8 * start + 1] for start in range(20)]  # More than the slots.
    together = decode_together(case.server, prompts, 12)
    case.agree(case.server, prompts, together, case.limits)
    if case.cpu:
        assert together == [decode(case.server, prompt, 12) for prompt in prompts]


def test_a_mask_limits_the_tokens(case):
    form = {"type": "json_schema", "json_schema": {"schema": {"enum": [[True], "yoke"]}}}
    choices = case.server.complete(prompt=[1, 2], response_format=form, n=4, seed=1)["choices"]
    assert {choice["text"] for choice in choices} <= {"[true]", '"yoke"'}
