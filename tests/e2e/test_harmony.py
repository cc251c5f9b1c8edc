"""gpt-oss's dialect, whose replies are runs of messages with control tokens in their headers."""

import json

import pytest
from families import OPENAI_TOOLS, cue, say
from reciter import write_reciter

ANALYSIS = "<|channel|>analysis<|message|>"
NEXT = "<|end|><|start|>assistant"
CALL = "<|channel|>commentary to=functions.weather <|constrain|>json<|message|>"
FINAL = "<|channel|>final<|message|>"
SCRIPTS = {
    "call": f'{ANALYSIS}Hm.{NEXT}<|channel|>commentary<|message|>So.{NEXT}{CALL}{{"city": "Oslo"}}',
    "answer": f"{ANALYSIS}Mild.{NEXT}{FINAL}It is 21 °C.",
}


@pytest.fixture(scope="module", params=[False, True], ids=["ours", "published"])
def serve(request, serve_family, tmp_path_factory):
    def start(scripts):
        path = tmp_path_factory.mktemp("reciter") / "harmony.gguf"
        write_reciter(path, scripts)
        return serve_family("harmony", request.param, path)

    return start


@pytest.fixture(scope="module")
def chat(serve):
    return serve(SCRIPTS)


def test_a_round_trip(chat):
    choice = chat.choice(messages=cue("call"), tools=OPENAI_TOOLS)
    message = choice["message"]
    (call,) = message["tool_calls"]
    assert (message["reasoning_content"], message["content"]) == ("Hm.", "So.")
    assert call["function"] == {"name": "weather", "arguments": '{"city":"Oslo"}'}
    assert choice["finish_reason"] == "tool_calls"
    messages = [*cue("call"), message, say("tool", "[[answer]]", tool_call_id=call["id"])]
    answer = chat.choice(messages=messages, tools=OPENAI_TOOLS)["message"]
    assert answer == say("assistant", "It is 21 °C.", reasoning_content="Mild.")


# Under a constraint the prompt opens the analysis, from where the model recites its only script.
def test_a_forced_call(serve):
    chat = serve({"call": f'{ANALYSIS}Hm.{NEXT}{CALL}{{"city": "Oslo"}}'})
    message = chat.choice(messages=cue("call"), tools=OPENAI_TOOLS, tool_choice="required")[
        "message"
    ]
    assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == {"city": "Oslo"}


def test_a_schema(serve):
    chat = serve({"json": f'{ANALYSIS}Hm.{NEXT}{FINAL}{{"degrees": 21}}'})
    message = chat.choice(messages=cue("json"), response_format={"type": "json_object"})["message"]
    assert message == say("assistant", '{"degrees": 21}', reasoning_content="Hm.")


def test_a_history_that_the_template_would_refuse(chat):
    messages = [say("user", "Hi."), say("tool", "[[answer]]", tool_call_id="gone")]
    schema = {"properties": {"zone": {"type": "integer", "enum": [1, 2], "default": 1}}}
    tools = [{"type": "function", "function": {"name": "now", "parameters": schema}}]
    assert chat.choice(messages=messages, tools=tools)["message"]["content"] == "It is 21 °C."
