"""Drafting from the context changes no reply, and says what it gains."""

import json
import math
import random

import pytest
from harness import CPU, REFERENCE, TINY, Server, refusal, run_yoke
from scoring import F16_CACHE, REFERENCE_LIMITS, assert_replies_follow, decode

SIZES = ["--context", 512, "--parallel", 2]
# The penalties make a random model fall back on a few tokens, so its drafts are right at times.
REPETITIVE = {"frequency_penalty": -0.1, "presence_penalty": -2}
SETTINGS = [{}, REPETITIVE, {**REPETITIVE, "temperature": 0.7, "top_k": 3, "seed": 1}]
PROMPT = [random.Random(i).choice([5, 6, 7]) for i in range(50)]


def replies(server):
    """Each is followed by a second turn, which starts from what the first has left in the cache."""
    results = []
    for settings in SETTINGS:
        results.append(decode(server, PROMPT, 90, **settings))
        results.append(decode(server, [*PROMPT, *results[-1][0], 9], 10, **settings))
    return results


def assert_drafts_were_right_and_wrong(server):
    drafts = server.status()["drafts"]
    assert 0 < int(drafts["accepted_tokens"]) < int(drafts["drafted_tokens"])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, ["--ranks", 1]) for name in REFERENCE_LIMITS),
        *(
            (name, ["--ranks", 2, "--split", split])
            for name in ("llama", "qwen3moe", "qwen35moe", "qwen4exp", "deepseek4")
            for split in ("tensor", "layer", "expert")
            if (name, split) != ("llama", "expert")
        ),
        ("qwen4exp", ["--ranks", 1, "--kv", "int8"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(map(str, value[1::2])),
)
def test_replies_are_the_same_to_the_bit(name, options):
    command = [REFERENCE / f"{name}.gguf", *CPU, *SIZES, *options, "--speculate"]
    with Server(*command, "off") as plain, Server(*command, "on") as drafting:
        assert replies(drafting) == replies(plain)
        assert_drafts_were_right_and_wrong(drafting)
        assert drafting.status()["cached_tokens"] == plain.status()["cached_tokens"]
        assert "drafts" not in plain.status()


@pytest.mark.parametrize(
    "devices", [[*CPU, "--ranks", 1], pytest.param(["--devices", "0"], marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("cache", [[], ["--expert-cache-slots", 6]], ids=["whole", "cached"])
def test_drafted_replies_score_alike(devices, cache):
    model = REFERENCE / "qwen4exp.gguf"
    with (
        Server(model, *devices, *SIZES, *cache, "--speculate", "on") as drafting,
        Server(model, *CPU, *SIZES) as judge,
    ):
        drafted = [decode(drafting, PROMPT, 90, **settings) for settings in SETTINGS]
        assert_replies_follow(judge, [PROMPT] * len(drafted), drafted, F16_CACHE)
        assert_drafts_were_right_and_wrong(drafting)


def test_drafted_tokens_are_drawn_as_often_as_the_model_says():
    """Counts how often a pair of tokens goes on as it did the last time: the usual draft."""
    seen = expected = variance = 0
    with Server(TINY, *CPU, *SIZES, "--speculate", "on") as server:
        for seed in range(30):
            body = {"prompt": PROMPT, "max_tokens": 400, "ignore_eos": True, "seed": seed}
            choice = server.choice(
                **body, temperature=1, top_k=2, logprobs=2, return_token_ids=True
            )
            tokens, logprobs = choice["token_ids"], choice["logprobs"]
            followers = {}
            for at in range(2, len(tokens)):
                pair, top = tuple(tokens[at - 2 : at]), logprobs["top_logprobs"][at]
                guess, followers[pair] = followers.get(pair), logprobs["tokens"][at]
                if len(top) == 2 and guess in top:
                    chance = math.exp(top[guess]) / sum(map(math.exp, top.values()))
                    seen += guess == followers[pair]
                    expected += chance
                    variance += chance * (1 - chance)
        assert_drafts_were_right_and_wrong(server)
    print(f"{seen} times, against {expected:.0f} ± {variance**0.5:.0f}")
    assert expected > 300 and abs(seen - expected) < 3.5 * variance**0.5


def test_status_and_metrics_show_the_drafts():
    with Server(TINY, *CPU, *SIZES, "--speculate", "on") as server:
        decode(server, PROMPT, 200, **REPETITIVE)
        drafts, metrics = server.status()["drafts"], server.request("GET", "/metrics").text
        text = run_yoke("status", "--grpc", server.grpc).stdout
    drafted, accepted = int(drafts["drafted_tokens"]), int(drafts["accepted_tokens"])
    figures = dict(line.split() for line in metrics.splitlines() if line.startswith("yoke_draft_"))
    assert {name: float(value) for name, value in figures.items()} == pytest.approx(
        {
            "yoke_draft_tokens_total": drafted,
            "yoke_draft_accepted_tokens_total": accepted,
            "yoke_draft_acceptance_ratio": accepted / drafted,
            "yoke_draft_gain": drafts["gain"],
        }
    )
    assert f"of {drafted} tokens accepted, for a gain of {drafts['gain']:.2f} times" in text


def test_exact_results_rule_drafts_out():
    def chosen(*options):
        return json.loads(run_yoke("plan", TINY, *CPU, "--json", *options).stdout)["speculate"]

    assert (chosen(), chosen("--exact")) == ("auto", "off")
    assert "--speculate on" in refusal("plan", TINY, *CPU, "--exact", "--speculate", "on")
