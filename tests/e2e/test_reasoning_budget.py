"""The tiny model never closes its reasoning by itself, and its greedy replies are reproducible."""

import json

import pytest
from harness import CPU, HELLO, ROOT, Server

pytest.importorskip("grpc")

TEMPLATE = "{% for m in messages %}{{ m.content }}\n{% endfor %}<think>\n"
GREEDY = {"sampling": {"temperature": 0}, "logprobs": 1}


@pytest.fixture(scope="module", params=["qwen3moe", "qwen35moe"])
def thinker(request, tmp_path_factory):
    """With attention only, and with a recurrent state."""
    template = tmp_path_factory.mktemp("template") / "chat.jinja"
    template.write_text(TEMPLATE)
    model = ROOT / f"tests/data/reference/{request.param}.gguf"
    with Server(model, *CPU, "--ranks", 1, "--context", 512, "--chat-template", template) as server:
        yield server


@pytest.fixture
def generate(thinker, connect, proto):
    def run(**fields):
        whole = proto.GenerateResponse()
        text = reasoning = ""
        for response in connect(thinker).Generate(proto.GenerateRequest(**GREEDY, **fields)):
            text, reasoning = text + response.text, reasoning + response.reasoning
            whole.MergeFrom(response)
        whole.text, whole.reasoning = text, reasoning
        assert whole.usage.completion_tokens == len(whole.token_ids) == len(whole.logprobs)
        return whole

    return run


@pytest.mark.parametrize("budget", [0, 1, 70])
def test_the_reply_goes_on_after_the_closing_tokens(generate, budget):
    chat = {"messages": HELLO, "max_tokens": 100, "ignore_eos": True, "echo": True}
    free, bounded = generate(**chat), generate(**chat, reasoning_budget=budget)
    assert free.text == "" and bounded.text != "" and len(bounded.token_ids) == 100
    assert bounded.token_ids[:budget] == free.token_ids[:budget]
    assert bounded.prompt == free.prompt and "</think>" not in bounded.reasoning + bounded.text

    forced = [entry.token for entry in bounded.logprobs if entry.token.logprob == 0]
    assert b"".join(token.piece for token in forced).strip() == b"</think>"
    end = budget + len(forced)
    start = [*bounded.prompt.token_ids, *bounded.token_ids[:end]]
    rest = generate(token_ids=start, max_tokens=100 - end, ignore_eos=True)
    assert bounded.token_ids[end:] == rest.token_ids


def test_a_budget_changes_nothing_unless_it_is_met_while_reasoning(generate):
    for prompt, budget in (({"messages": HELLO}, 20), ({"text": "a"}, 3), ({"text": "a"}, 12)):
        fields = prompt | {"max_tokens": 20, "ignore_eos": True}
        assert generate(**fields, reasoning_budget=budget).logprobs == generate(**fields).logprobs


def test_the_closing_tokens_count_towards_max_tokens(generate, proto):
    reply = generate(messages=HELLO, max_tokens=11, reasoning_budget=10, ignore_eos=True)
    assert (len(reply.token_ids), reply.finish_reason) == (11, proto.FINISH_REASON_LENGTH)


def test_a_schema_holds_after_the_budget(generate):
    schema = json.dumps({"enum": ["yes", "no"]})
    reply = generate(messages=HELLO, max_tokens=100, reasoning_budget=10, json_schema=schema)
    assert reply.reasoning and json.loads(reply.text) in ("yes", "no")
