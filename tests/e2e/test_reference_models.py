"""The reference models against Transformers' values. test_splits.py has more kinds of rank."""

import json
from types import SimpleNamespace

import pytest
from harness import CPU, REFERENCE, Server
from scoring import (
    F16_CACHE,
    REFERENCE_LIMITS,
    assert_close,
    assert_replies_score_alike,
    decode,
    decode_together,
    score,
)

RANKS = {
    "cpu1": [*CPU, "--ranks", 1],
    "cpu2": [*CPU, "--ranks", 2],
    "gpu1": ["--devices", "0"],
}
VOCABULARY = 512
CASES = [
    pytest.param(
        (name, ranks), id=f"{name}-{ranks}", marks=[pytest.mark.gpu] * ("cpu" not in ranks)
    )
    for name in REFERENCE_LIMITS
    for ranks in RANKS
]


@pytest.fixture(scope="module", params=CASES)
def case(request):
    name, ranks = request.param
    expected = json.loads((REFERENCE / f"{name}.json").read_text())
    with Server(REFERENCE / f"{name}.gguf", *RANKS[ranks], "--context", 1024) as server:
        assert len(server.workers()) == int(ranks[-1])
        limits = REFERENCE_LIMITS[name]
        yield SimpleNamespace(server=server, limits=limits, cpu="cpu" in ranks, **expected)


def test_log_probabilities(case):
    names = score(case.server, list(range(VOCABULARY)))["tokens"]
    assert len(set(names)) == VOCABULARY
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


def test_decoding_agrees_with_prompt_processing(case):
    # A 99th percentile needs hundreds of values. Each reply crosses into a second page.
    prompts = [case.tokens[start : start + 40] for start in range(0, 160, 20)]
    replies = [decode(case.server, prompt, 64, temperature=1, seed=1) for prompt in prompts]
    assert_replies_score_alike(case.server, prompts, replies, case.limits)


def test_a_batch_agrees_with_requests_alone(case):
    prompts = [case.tokens[start : 8 * start + 1] for start in range(20)]  # More than the slots.
    together = decode_together(case.server, prompts, 12)
    assert_replies_score_alike(case.server, prompts, together, case.limits)
    if case.cpu:
        assert together == [decode(case.server, prompt, 12) for prompt in prompts]
