"""Anthropic's routes. test_tools.py has the round trips."""

import json

import pytest
from families import ANTHROPIC_TOOLS, cue, say
from harness import HELLO

IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


@pytest.fixture
def post(serve_family):
    def send(route="/v1/messages?beta=true", **body):
        return serve_family("qwen3").request("POST", route, json={"max_tokens": 500} | body)

    return send


def test_the_events_come_in_order(post):
    reply = post(messages=cue("qwen3"), tools=ANTHROPIC_TOOLS, stream=True)
    steps = []
    for event in reply.content.decode().split("\n\n")[:-1]:
        name, data = event.removeprefix("event: ").split("\ndata: ")
        assert json.loads(data)["type"] == name
        step = name, json.loads(data).get("index")
        if name != "ping" and step not in steps[-1:]:
            steps.append(step)
    blocks = [(f"content_block_{part}", i) for i in range(4) for part in ("start", "delta", "stop")]
    ending = [("message_delta", None), ("message_stop", None)]
    assert steps == [("message_start", None), *blocks, *ending]


def test_stop_reasons(post):
    stopped = post(messages=cue("answer"), stop_sequences=["21"]).json()
    assert stopped["content"] == [{"type": "text", "text": "It is "}]
    assert (stopped["stop_reason"], stopped["stop_sequence"]) == ("stop_sequence", "21")
    cut = post(messages=cue("answer"), max_tokens=2).json()
    assert (cut["stop_reason"], cut["usage"]["output_tokens"]) == ("max_tokens", 2)
    full = post(messages=[say("user", "[[answer]]" + "x" * (8192 - 20))]).json()
    assert (full["stop_reason"], full["usage"]["output_tokens"]) == (
        "model_context_window_exceeded",
        2,
    )


@pytest.mark.parametrize(
    "body, prompt",
    [
        ({"system": "Be brief."}, "[system]Be brief.[user]Hello[assistant]"),
        ({"thinking": {"type": "disabled"}}, "[user]Hello[assistant]<think></think>"),
        ({"messages": [*HELLO, say("assistant", "Well")]}, "[user]Hello[assistant]Well"),
        ({"tools": [{"type": "web_search_20250305", "name": "w"}]}, "[user]Hello[assistant]"),
        ({"metadata": {"user_id": "me"}, "cache_control": {}}, "[user]Hello[assistant]"),
    ],
)
def test_counting_tokens(post, body, prompt):
    reply = post("/v1/messages/count_tokens", **{"messages": HELLO} | body)
    assert reply.json() == {"input_tokens": len(prompt)}  # A token for a byte.


@pytest.mark.parametrize(
    "body, message",
    [
        ({"messages": None}, "messages is required"),
        ({"messages": [say("tool", "a")]}, 'messages[0].role is "tool"'),
        ({"messages": [say("user", [IMAGE])]}, "the model takes only text"),
        ({"messages": [say("user", [{"type": "video"}])]}, 'content[0].type is "video"'),
        ({"system": [IMAGE]}, "system cannot hold an image"),
        ({"messages": [say("user", "a" * 9000)]}, "prompt is too long: 9017 tokens > "),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0].type"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers is not supported"),
        ({"system": 1}, "system must be"),
    ],
)
def test_refusals(post, body, message):
    reply = post(**{"messages": HELLO, "stream": True} | body)
    assert (reply.status_code, reply.json()["type"]) == (400, "error")
    assert reply.json()["error"]["type"] == "invalid_request_error"
    assert message in reply.json()["error"]["message"]
