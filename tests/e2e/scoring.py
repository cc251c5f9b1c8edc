"""Reads log-probabilities from a server, and compares them."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np

# Limits on the absolute error: its mean, and the value at a percentile.
IDENTICAL = {"mean": 0, "percentile": 100, "limit": 0}
F16_CACHE = {"mean": 0.005, "percentile": 100, "limit": 0.05}
EIGHT_BIT_ACTIVATIONS = {"mean": 0.1, "percentile": 99, "limit": 0.4}
# On generated text, 8-bit rounding tips a near tie between experts at about 1% of the positions.
EIGHT_BIT_NEAR_TIES = {"mean": 0.1, "percentile": 95, "limit": 0.2}
OUTLIER_SHARE = 0.04  # Such ties put up to this share of a GPU's positions beyond a limit.
REFERENCE_VOCABULARY = 512
REFERENCE_LIMITS = {
    "llama": F16_CACHE,
    "qwen3moe": F16_CACHE,
    "qwen3moe-quant": EIGHT_BIT_ACTIVATIONS,
    "qwen35moe": F16_CACHE,
    "qwen4exp": F16_CACHE,
    "qwen4exp-unmerged": F16_CACHE,
    "deepseek4": EIGHT_BIT_ACTIVATIONS,
}
WITH_STATE = ["qwen35moe", "qwen4exp", "qwen4exp-unmerged", "deepseek4"]


def assert_close(actual, expected, limits):
    assert len(actual) == len(expected) > 0
    errors = np.abs(np.array(actual) - np.array(expected))
    mean, high = errors.mean(), np.percentile(errors, limits["percentile"])
    report = f"mean {mean:.4f}, percentile {limits['percentile']} {high:.4f}, of {len(errors)}"
    print(report)
    assert mean <= limits["mean"] and high <= limits["limit"], report


def score(server, tokens, top=0):
    """The `logprobs` of a prompt."""
    return server.choice(prompt=tokens, max_tokens=0, echo=True, logprobs=top)["logprobs"]


def decode_in_one_request(server, prompts, count, **sampling):
    """Each prompt's generated tokens and their log-probabilities. Greedy unless told otherwise."""
    choices = server.complete(
        prompt=prompts,
        max_tokens=count,
        ignore_eos=True,
        logprobs=0,
        return_token_ids=True,
        **{"temperature": 0, **sampling},
    )["choices"]
    assert [len(choice["token_ids"]) for choice in choices] == [count] * len(prompts)
    return [(choice["token_ids"], choice["logprobs"]["token_logprobs"]) for choice in choices]


def decode(server, prompt, count, **sampling):
    return decode_in_one_request(server, [prompt], count, **sampling)[0]


def decode_together(server, prompts, count, **sampling):
    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(lambda prompt: decode(server, prompt, count, **sampling), prompts))


def assert_replies_score_alike(judge, prompts, replies, limits):
    """Each reply's log-probabilities are those that `judge` gives its tokens as a prompt."""
    actual, expected = [], []
    for prompt, (tokens, logprobs) in zip(prompts, replies, strict=True):
        actual += logprobs
        expected += score(judge, prompt + tokens)["token_logprobs"][len(prompt) :]
    assert_close(actual, expected, limits)


def assert_replies_follow(judge, prompts, replies, limits):
    """The same for replies from a reference mixture of experts, but for a few outliers.

    Only the reference's own tokens are free of near ties between experts. Elsewhere, two kernels
    may choose differently at a few positions, and their results then lie far apart.
    """
    pooled = []
    for prompt, (tokens, logprobs) in zip(prompts, replies, strict=True):
        expected = score(judge, prompt + tokens)["token_logprobs"][len(prompt) :]
        errors = np.abs(np.array(logprobs) - np.array(expected))
        print("median, 90%, most:", np.percentile(errors, [50, 90, 100]).round(4))
        assert np.median(errors) <= limits["limit"]
        pooled += list(errors)
    outliers = sum(not error <= limits["limit"] for error in pooled)
    report = f"{outliers} outliers of {len(pooled)}, median {np.median(pooled):.4f}"
    print(report)
    # A count that comes by chance seldom lies three standard deviations above its mean.
    usual = OUTLIER_SHARE * len(pooled)
    assert outliers <= usual + 3 * math.sqrt(usual * (1 - OUTLIER_SHARE)), report
    assert np.median(pooled) <= limits["mean"], report


def assert_decoding_matches(server, reference, batches, limits):
    """Runs each batch of the reference's positions as a decode step, by caching all before them."""
    names = score(server, list(range(REFERENCE_VOCABULARY)))["tokens"]
    tokens, actual, expected = reference["tokens"], [], []
    score(server, tokens)
    has_state = server.status()["plan"]["has_state"]
    for batch in batches:
        if has_state and any(batch):  # These leave checkpoints, and run in chunks of odd sizes.
            server.complete(prompt=[tokens[:end] for end in batch if end > 0], max_tokens=1)
        prompts = [tokens[: position + 1] for position in batch]
        reply = server.complete(prompt=prompts, max_tokens=1, logprobs=20)
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == sum(batch)
        for position, choice in zip(batch, reply["choices"], strict=True):
            (found,) = choice["logprobs"]["top_logprobs"]
            actual += [found[names[token]] for token, _ in reference["top"][position]]
            expected += [logprob for _, logprob in reference["top"][position]]
    assert_close(actual, expected, limits)
