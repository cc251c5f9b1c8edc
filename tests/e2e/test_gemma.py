"""Gemma 4's dialect, whose arguments are not JSON, and whose turn goes on after their results."""

import json

import pytest
from families import ANSWER, ARGUMENTS, OPENAI_TOOLS, PROSE, REASONING, cue, say
from reciter import write_reciter

CALLS = "".join(
    f'<|tool_call>call:weather{{city:<|"|>{a["city"]}<|"|>,days:{a["days"]}}}<tool_call|>'
    for a in ARGUMENTS
)
SCRIPTS = {"call": f"<|channel>thought\n{REASONING}\n<channel|>{PROSE}{CALLS}", "answer": ANSWER}


@pytest.fixture(scope="module", params=[False, True], ids=["ours", "published"])
def chat(request, serve_family, tmp_path_factory):
    path = tmp_path_factory.mktemp("reciter") / "gemma.gguf"
    write_reciter(path, SCRIPTS)
    return serve_family("gemma", request.param, path)


def test_a_round_trip(chat):
    options = {"tools": OPENAI_TOOLS, "reasoning_effort": "low"}
    choice = chat.choice(messages=cue("call"), **options)
    message = choice["message"]
    assert (message["reasoning_content"], message["content"]) == (REASONING, PROSE)
    assert [json.loads(c["function"]["arguments"]) for c in message["tool_calls"]] == ARGUMENTS
    assert choice["finish_reason"] == "tool_calls"
    results = [say("tool", "[[answer]]", tool_call_id=c["id"]) for c in message["tool_calls"]]
    answer = chat.choice(messages=[*cue("call"), message, *results], **options)["message"]
    assert answer == say("assistant", ANSWER)


def test_text_before_a_call_does_not_end_the_models_turn(serve_family, proto, connect):
    call = {"id": "a", "name": "weather", "arguments": '{"city": "Oslo"}'}
    messages = [
        say("user", "Hi."),
        say("assistant", PROSE, tool_calls=[call]),
        say("tool", "Mild.", tool_call_id="a"),
    ]
    client = connect(serve_family("gemma", published=True))
    text = client.Tokenize(proto.TokenizeRequest(messages=messages)).text
    assert PROSE in text and text.endswith("<tool_response|>")
