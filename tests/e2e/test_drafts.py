"""Drafting changes no reply, and says what it gains."""

import json
import math
import random

import numpy as np
import pytest
from harness import CPU, REFERENCE, TINY, Server, refusal, run_yoke
from scoring import (
    F16_CACHE,
    REFERENCE_LIMITS,
    assert_replies_follow,
    decode,
    decode_in_one_request,
    score,
)

SIZES = ["--context", 512, "--parallel", 4]
# The penalties make a random model fall back on a few tokens, so its drafts are right at times.
REPETITIVE = {"frequency_penalty": -0.1, "presence_penalty": -2}
# A random head is right when the noise, which it shares with the model, outweighs the logits.
NOISY = {"temperature": 4, "seed": 2}
SETTINGS = [{}, REPETITIVE, {**REPETITIVE, "temperature": 0.7, "top_k": 3, "seed": 1}, NOISY]
PROMPT = [random.Random(i).choice([5, 6, 7]) for i in range(50)]
PROMPTS = [PROMPT[start:] for start in (0, 3, 11, 20)]
HEADS = REFERENCE.parent / "drafts"
WITH_HEAD = ["qwen35moe", "qwen4exp", "deepseek4", "glm4moe", "glm5-next"]
LIMITS = {**REFERENCE_LIMITS, "glm4moe": F16_CACHE, "glm5-next": F16_CACHE}
STAGES_WITH_CACHES = ["--split", "layer", "--expert-cache-slots", 6]
GPU = pytest.mark.gpu


def with_head(name, folder):
    """The reference model, with its head beside it unless it has one of its own."""
    for source in (REFERENCE / f"{name}.gguf", *HEADS.glob(f"mtp-{name}.gguf")):
        (folder / source.name).symlink_to(source)
    return folder / f"{name}.gguf"


def plan_of(model, *options):
    return json.loads(run_yoke("plan", model, *CPU, "--json", *options).stdout)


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
        *((name, ["--ranks", 1]) for name in LIMITS),
        *(
            (name, ["--ranks", 2, "--split", split])
            for name in ("llama", "qwen3moe", *WITH_HEAD)
            for split in ("tensor", "layer", "expert")
            if (name, split) != ("llama", "expert")
        ),
        ("qwen4exp", ["--ranks", 1, "--kv", "int8"]),
        ("gpt-oss", ["--ranks", 2, "--split", "layer"]),
        ("gpt-oss", ["--ranks", 2, "--split", "tensor", "--kv", "int8"]),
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
    ("name", "options"),
    [
        *((name, ["--ranks", 1]) for name in ("qwen3moe", "gpt-oss", *WITH_HEAD)),
        ("qwen4exp", ["--ranks", 2, "--split", "tensor"]),
        ("deepseek4", ["--ranks", 2, "--split", "expert"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(map(str, value[1::2])),
)
def test_several_streams_draft_together_and_stay_the_same(name, options, tmp_path):
    def replies_of(server, streams):
        prompts = PROMPTS[:streams]
        return [decode_in_one_request(server, prompts, 70, **each) for each in SETTINGS]

    command = [with_head(name, tmp_path), *CPU, *SIZES, *options, "--speculate"]
    with Server(*command, "off") as plain, Server(*command, "on") as drafting:
        for streams in (4, 3, 2):
            before = int(drafting.status()["drafts"].get("drafted_tokens", 0))
            assert replies_of(drafting, streams) == replies_of(plain, streams)
            assert int(drafting.status()["drafts"]["drafted_tokens"]) > before
        assert_drafts_were_right_and_wrong(drafting)


@pytest.mark.parametrize("name", ["qwen4exp", "deepseek4"])
@pytest.mark.parametrize("split", ["tensor", "layer", "expert"])
def test_replies_are_the_same_with_a_head_from_another_file(name, split, tmp_path):
    command = [with_head(name, tmp_path), *CPU, *SIZES, "--ranks", 2, "--split", split]
    with (
        Server(*command, "--speculate", "off") as plain,
        Server(*command, "--speculate", "on") as drafting,
    ):
        assert drafting.status()["plan"]["draft_head"] == f"mtp-{name}.gguf"
        assert replies(drafting) == replies(plain)
        assert_drafts_were_right_and_wrong(drafting)


@pytest.mark.parametrize("name", ["qwen3moe", *WITH_HEAD])
@pytest.mark.parametrize(
    "options",
    [
        [*CPU, "--expert-cache-slots", 6],
        [*CPU, "--ranks", 2, *STAGES_WITH_CACHES],
        pytest.param(["--devices", "0"], marks=GPU),
        pytest.param(["--devices", "0", "--expert-cache-slots", 6], marks=GPU),
        pytest.param(["--devices", "0,0", *STAGES_WITH_CACHES], marks=GPU),
        *(
            pytest.param(["--devices", "0,0", "--split", split], marks=GPU)
            for split in ("tensor", "layer", "expert")
        ),
    ],
    ids=lambda options: "-".join(map(str, options[1::2])),
)
def test_drafted_replies_are_greedy_but_for_near_ties(name, options, tmp_path):
    model, limits = with_head(name, tmp_path), LIMITS[name]
    with (
        Server(model, *options, *SIZES, "--speculate", "on") as drafting,
        Server(model, *CPU, *SIZES, "--speculate", "off") as judge,
    ):
        drafted = [decode(drafting, PROMPT, 60, **settings) for settings in SETTINGS]
        together = decode_in_one_request(drafting, PROMPTS, 30, **REPETITIVE)
        prompts = [PROMPT] * len(drafted) + PROMPTS
        assert_replies_follow(judge, prompts, drafted + together, limits)
        assert_drafts_were_right_and_wrong(drafting)
        scores = score(judge, PROMPT + drafted[0][0], top=1)
    shortfalls = [
        max(top.values()) - logprob
        for top, logprob in zip(
            scores["top_logprobs"][len(PROMPT) :],
            scores["token_logprobs"][len(PROMPT) :],
            strict=True,
        )
    ]
    # A near tie between experts moves a few positions further.
    assert np.percentile(shortfalls, 90) <= limits["limit"]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", [*CPU]),
        ("qwen4exp", [*CPU, "--ranks", 2, "--split", "tensor"]),
        ("glm4moe", [*CPU, "--ranks", 2, "--split", "layer"]),
        pytest.param("llama", ["--devices", "0"], marks=GPU),
    ],
)
def test_structured_replies_are_drafted_and_stay_the_same(name, options, tmp_path):
    row = {"type": "object", "properties": {"kind": {"enum": ["ab", "ac"]}}, "required": ["kind"]}
    schema = {"type": "array", "items": row | {"additionalProperties": False}, "minItems": 9}
    body = {
        "messages": [{"role": "user", "content": "Hi"}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
        "max_tokens": 200,
    }

    def contents(server):
        bodies = (body | {"temperature": 0} | each for each in [*SETTINGS, NOISY | {"n": 3}])
        replies = (server.request("POST", "/v1/chat/completions", json=each) for each in bodies)
        return [
            [choice["message"]["content"] for choice in reply.json()["choices"]]
            for reply in replies
        ]

    command = [with_head(name, tmp_path), *options, *SIZES, "--speculate"]
    with Server(*command, "off") as plain, Server(*command, "on") as drafting:
        assert contents(drafting) == contents(plain)
        assert_drafts_were_right_and_wrong(drafting)


def test_a_head_is_found_beside_the_model_and_a_wrong_one_is_explained(tmp_path):
    model = with_head("qwen4exp", tmp_path)
    head = tmp_path / "mtp-qwen4exp.gguf"
    (tmp_path / "mtp-other.gguf").symlink_to(HEADS / "mtp-deepseek4.gguf")
    (tmp_path / "mtp-cut.gguf").write_bytes(head.read_bytes()[:-999])
    assert plan_of(model)["draft_head"] == head.name
    assert plan_of(model, "--speculate", "off")["draft_head"] == ""
    for name in ("qwen35moe", "glm4moe"):
        assert plan_of(REFERENCE / f"{name}.gguf")["draft_head"] == "built-in"
    head.unlink()
    assert plan_of(model)["draft_head"] == ""
    warnings = run_yoke("plan", model, *CPU).stderr
    assert "mtp-other.gguf: it is for the architecture deepseek4" in warnings
    assert "no draft head from" in warnings and "mtp-cut.gguf" in warnings


def test_a_head_in_a_folder_of_its_own_is_found_and_another_can_be_named(tmp_path):
    model, head = tmp_path / "UD-Q4_K_XL/M-UD-Q4_K_XL.gguf", tmp_path / "MTP/mtp-M-Q8_0.gguf"
    for link, source in [(model, REFERENCE / "qwen4exp.gguf"), (head, HEADS / "mtp-qwen4exp.gguf")]:
        link.parent.mkdir()
        link.symlink_to(source)
    assert plan_of(model)["draft_head"] == "../MTP/mtp-M-Q8_0.gguf"
    assert plan_of(model, "--mtp", "off")["draft_head"] == ""

    head = head.rename(tmp_path / "mtp-N-Q8_0.gguf")
    (tmp_path / "N-Q8_0.gguf").touch()
    assert plan_of(model)["draft_head"] == ""
    assert f"{head} is not used, since its owner" in run_yoke("plan", model, *CPU).stderr
    with Server(model, *CPU, *SIZES, "--speculate", "on", "--mtp", head) as server:
        server.complete(prompt=PROMPT, max_tokens=20, ignore_eos=True)
        status = server.status()
    assert status["plan"]["draft_head"] == "../mtp-N-Q8_0.gguf"
    assert int(status["drafts"]["drafted_tokens"]) > 0


@pytest.mark.parametrize(
    "model, head, message",
    [
        (REFERENCE / "qwen4exp.gguf", HEADS / "mtp-deepseek4.gguf", "architecture deepseek4"),
        (REFERENCE / "qwen4exp.gguf", HEADS / "absent.gguf", "no such file"),
        (TINY, HEADS / "mtp-qwen4exp.gguf", "cannot have a draft head"),
    ],
)
def test_a_named_head_must_suit_the_model(model, head, message):
    result = run_yoke("plan", model, *CPU, "--mtp", head)
    assert result.returncode != 0 and message in result.stderr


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
        return plan_of(TINY, *options)["speculate"]

    assert (chosen(), chosen("--exact")) == ("auto", "off")
    assert "--speculate on" in refusal("plan", TINY, *CPU, "--exact", "--speculate", "on")
