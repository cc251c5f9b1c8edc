"""A model that is trained to call tools, through the official clients."""

import json
import os

import anthropic
import openai
import pytest
from harness import CPU, Server

pytestmark = pytest.mark.large

MODEL = "ibm-granite/granite-4.0-350m"
TOOL = {"name": "get_weather", "description": "Get the current weather in a city."}
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "The name of the city"}},
    "required": ["city"],
}
QUESTION = {"role": "user", "content": "What is the weather like in Boston right now?"}
RESULT = json.dumps({"temperature_celsius": 17, "sky": "cloudy"})


@pytest.fixture(scope="module")
def granite():
    with Server(MODEL, *CPU, "--context", 1024, "--parallel", 1, env=os.environ) as server:
        assert "warning" not in server.log
        yield server


def assert_reports_the_result(text):
    assert "17" in text and "cloudy" in text
    assert "<" not in text


@pytest.mark.parametrize("streams", [False, True])
def test_openai(granite, streams):
    http = openai.DefaultHttpxClient(trust_env=False)
    client = openai.OpenAI(base_url=granite.url + "/v1", api_key="none", http_client=http)

    def ask(*messages):
        tools = [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}]
        request = dict(model=MODEL, messages=messages, tools=tools, temperature=0, max_tokens=64)
        if not streams:
            return client.chat.completions.create(**request).choices[0]
        with client.chat.completions.stream(**request) as stream:
            return stream.get_final_completion().choices[0]

    first = ask(QUESTION)
    assert (first.finish_reason, first.message.content or "") == ("tool_calls", "")
    (call,) = first.message.tool_calls
    assert call.function.name == "get_weather"
    assert json.loads(call.function.arguments) == {"city": "Boston"}

    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    second = ask(QUESTION, first.message, result)
    assert second.finish_reason == "stop"
    assert_reports_the_result(second.message.content)


@pytest.mark.parametrize("streams", [False, True])
def test_anthropic(granite, streams):
    http = anthropic.DefaultHttpxClient(trust_env=False)
    client = anthropic.Anthropic(base_url=granite.url, api_key="none", http_client=http)

    def ask(*messages):
        tools = [TOOL | {"input_schema": SCHEMA}]
        request = dict(model=MODEL, messages=messages, tools=tools, max_tokens=64)
        request["extra_body"] = {"temperature": 0}
        if not streams:
            return client.messages.create(**request)
        with client.messages.stream(**request) as stream:
            return stream.get_final_message()

    first = ask(QUESTION)
    assert first.stop_reason == "tool_use"
    (call,) = first.content
    assert (call.name, call.input) == ("get_weather", {"city": "Boston"})

    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    second = ask(
        QUESTION,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    )
    assert second.stop_reason == "end_turn"
    (answer,) = second.content
    assert_reports_the_result(answer.text)
