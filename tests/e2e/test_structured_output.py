"""Replies of a given form, from a model with random weights, which left alone writes nonsense."""

import json

import pytest
from families import (
    ANTHROPIC_TOOLS,
    ARGUMENTS,
    OPENAI_TOOLS,
    PROSE,
    PUBLISHED,
    REASONING,
    cue,
    reasoning_of,
)
from harness import CPU, HELLO, TINY, Server
from scoring import score

jsonschema = pytest.importorskip("jsonschema")

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "minLength": 1, "maxLength": 6},
        "unit": {"enum": ["°C", 'say "F"', None]},
        "days": {"type": "integer", "minimum": -3, "exclusiveMaximum": 250},
        "spots": {"type": "array", "items": {"$ref": "#/$defs/spot"}, "maxItems": 2},
    },
    "required": ["name", "days"],
    "additionalProperties": False,
    "$defs": {"spot": {"anyOf": [{"type": "boolean"}, {"type": "number", "minimum": 0}]}},
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "trip", "schema": SCHEMA}}
TOOLS = [
    {"type": "function", "function": {"name": "plan", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "wait"}},
]
MANY = {"messages": HELLO, "n": 12, "seed": 1, "temperature": 2}


def check_replies(server):
    choices = server.complete(response_format=FORMAT, **MANY)["choices"]
    for choice in choices:
        assert choice["finish_reason"] == "stop"
        jsonschema.validate(json.loads(choice["message"]["content"]), SCHEMA)
    assert len({choice["message"]["content"] for choice in choices}) > 1


@pytest.mark.parametrize("split", ["tensor", "layer"])
def test_replies_follow_the_schema(split):
    with Server(TINY, *CPU, "--ranks", 2, "--split", split, "--context", 1024) as server:
        check_replies(server)


def test_logprobs_are_still_the_models(server):
    only = {"type": "json_schema", "json_schema": {"schema": {"const": [True]}}}
    choice = server.choice(prompt=[1, 2], response_format=only, logprobs=0, return_token_ids=True)
    assert choice["text"] == "[true]"
    scores = score(server, [1, 2, *choice["token_ids"]])["token_logprobs"][2:]
    assert choice["logprobs"]["token_logprobs"] == scores


def test_json_object(server):
    options = {"response_format": {"type": "json_object"}, "max_tokens": 400}
    choices = server.complete(**MANY | {"n": 32}, **options)["choices"]
    ended = [choice for choice in choices if choice["finish_reason"] == "stop"]
    assert ended and all(isinstance(json.loads(c["message"]["content"]), dict) for c in ended)


@pytest.mark.parametrize("family", PUBLISHED)
def test_a_required_call_follows_its_schema(serve_family, family):
    server = serve_family(family, model=TINY)
    options = MANY | {"tools": TOOLS, "reasoning_effort": "none", "parallel_tool_calls": False}
    named = {"type": "function", "function": {"name": "plan"}}
    for tool_choice, names in [("required", {"plan", "wait"}), (named, {"plan"})]:
        choices = server.complete(tool_choice=tool_choice, **options)["choices"]
        calls = [call["function"] for c in choices for call in c["message"]["tool_calls"]]
        assert len(calls) == len(choices) and {call["name"] for call in calls} == names
        for call in calls:
            schema = SCHEMA if call["name"] == "plan" else {"const": {}}
            jsonschema.validate(json.loads(call["arguments"]), schema)


@pytest.mark.parametrize("family", PUBLISHED)
def test_strict_tools_leave_a_right_reply_as_it_is(serve_family, family):
    tools = [tool | {"function": tool["function"] | {"strict": True}} for tool in OPENAI_TOOLS]
    message = serve_family(family).choice(
        messages=cue(family), tools=tools, reasoning_effort="low"
    )["message"]
    assert (message.get("reasoning_content", ""), message["content"]) == (
        reasoning_of(family),
        PROSE,
    )
    assert [
        json.loads(call["function"]["arguments"]) for call in message["tool_calls"]
    ] == ARGUMENTS


def test_reasoning_comes_before_the_form(serve_family):
    one = {"type": "json_schema", "json_schema": {"schema": {"items": {"type": "integer"}}}}
    choice = serve_family("qwen3.5").choice(messages=cue("list"), response_format=one)
    assert choice["message"]["reasoning_content"] == REASONING
    assert json.loads(choice["message"]["content"]) == [7, 8]


def test_anthropics_forms(serve_family):
    def ask(**more):
        body = {"messages": HELLO, "seed": 1, "thinking": {"type": "disabled"}} | more
        reply = serve_family("qwen3", model=TINY).request("POST", "/v1/messages", json=body)
        return reply.json()["content"]

    (text,) = ask(output_config={"format": {"type": "json_schema", "schema": SCHEMA}})
    jsonschema.validate(json.loads(text["text"]), SCHEMA)
    choice = {"type": "tool", "name": "plan", "disable_parallel_tool_use": True}
    tools = [*ANTHROPIC_TOOLS, {"name": "plan", "input_schema": SCHEMA}]
    (call,) = ask(tools=tools, tool_choice=choice)
    jsonschema.validate(call["input"], SCHEMA)


def test_an_unsupported_keyword_is_refused_by_name(server):
    schema = {"properties": {"day": {"type": "string", "format": "date"}}}
    form = {"type": "json_schema", "json_schema": {"schema": schema}}
    reply = server.post({"messages": HELLO, "response_format": form})
    assert reply.status_code == 400 and '"format"' in reply.json()["error"]["message"]
