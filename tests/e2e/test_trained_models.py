"""Trained models, fetched by their hub names, against what Transformers computes."""

import json
import math
import os
from types import SimpleNamespace

import pytest
from harness import CPU, ROOT, Server
from scoring import F16_CACHE, assert_close, score

# The usual limits hold only where no choice of experts is a near tie. On Granite's cases, rounding
# K and V to float16 flips some, and moves Transformers' own values by 0.027 on average and 0.99 at
# most. Twice that is allowed.
LIMITS = {
    "smollm2": F16_CACHE,
    "granite4": F16_CACHE,
    "granite": {"mean": 2 * 0.027, "percentile": 100, "limit": 2 * 0.99},
}
MODELS = [
    pytest.param("smollm2", marks=pytest.mark.hub),
    pytest.param("granite", marks=pytest.mark.large),
    pytest.param("granite4", marks=pytest.mark.large),
]


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    path = ROOT / f"tests/data/transformers/{request.param}.json"
    expected = json.loads(path.read_text(encoding="utf-8"))
    options = [*CPU, "--ranks", 2, "--context", 512, "--parallel", 2]
    with Server(expected["model"], *options, env=os.environ) as server:
        yield SimpleNamespace(server=server, limits=LIMITS[request.param], **expected)


def test_template_and_tokens(model, proto, connect):
    client = connect(model.server)
    for case in model.cases:
        response = client.Tokenize(proto.TokenizeRequest(messages=case["messages"]))
        assert response.text == case["rendered"]
        assert list(response.token_ids) == case["prompt_ids"]


def test_greedy_answers(model):
    for case in model.cases:
        reply = model.server.complete(
            messages=case["messages"],
            temperature=0,
            max_tokens=model.max_tokens,
            return_token_ids=True,
        )
        (choice,) = reply["choices"]
        assert reply["model"] == model.model
        assert choice["message"]["content"] == case["greedy_text"]
        assert choice["token_ids"] == case["greedy_ids"]
        assert choice["finish_reason"] == case["finish_reason"]


def test_log_probabilities(model):
    actual, expected = [], []
    for case in model.cases:
        actual += score(model.server, case["prompt_ids"] + case["greedy_ids"])["token_logprobs"][1:]
        expected += case["prompt_logprobs"] + case["logprobs"]
    assert_close(actual, expected, model.limits)


@pytest.mark.hub
def test_keys_and_values_in_8_bits_barely_raise_the_perplexity():
    text = "".join((ROOT / f"docs/{name}.md").read_text() for name in ("architecture", "chat"))
    perplexities = {}
    for kind in ("f16", "int8"):
        options = [*CPU, "--context", 2048, "--parallel", 1, "--kv", kind]
        with Server("HuggingFaceTB/SmolLM2-135M-Instruct", *options, env=os.environ) as server:
            logprobs = score(server, text[:5500])["token_logprobs"][1:]
        perplexities[kind] = math.exp(-sum(logprobs) / len(logprobs))
    print(perplexities, "over", len(logprobs), "tokens")
    assert 0 < abs(perplexities["int8"] / perplexities["f16"] - 1) < 0.01
