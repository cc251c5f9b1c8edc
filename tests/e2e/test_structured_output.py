"""Replies of a given form, from a model with random weights, which left alone writes nonsense."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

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
from harness import CPU, HELLO, TINY, Server, send, sparing
from reciter import write_reciter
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


@pytest.mark.parametrize("family", [*PUBLISHED, "gemma"])
def test_a_required_call_follows_its_schema(serve_family, family):
    server = serve_family(family, model=TINY)
    options = MANY | {"tools": TOOLS, "reasoning_effort": "none", "parallel_tool_calls": False}
    named = {"type": "function", "function": {"name": "plan"}}
    for tool_choice, names, n in [("required", {"plan", "wait"}, 48), (named, {"plan"}, 6)]:
        choices = server.complete(tool_choice=tool_choice, **options | {"n": n})["choices"]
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


def form(schema):
    return {"type": "json_schema", "json_schema": {"name": "r", "schema": schema}}


def test_a_senseless_schema_is_refused_by_name(server):
    schema = {"properties": {"day": {"type": "string", "maxLength": "three"}}}
    reply = server.post({"messages": HELLO, "response_format": form(schema)})
    assert reply.status_code == 400 and '"maxLength"' in reply.json()["error"]["message"]


def test_a_tool_that_is_not_strict_is_never_refused(serve_family):
    odd = {"type": "function", "function": {"name": "odd", "parameters": {"$ref": "#/nowhere"}}}
    strict = {"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}
    server = serve_family("qwen3.5", model=TINY)
    for more in [{"tools": [odd, strict]}, {"tools": [odd], "tool_choice": "required"}]:
        assert server.post({"messages": HELLO, "max_tokens": 8} | more).status_code == 200


@pytest.mark.parametrize("family", PUBLISHED)
def test_tool_choice_rules_calls_out(serve_family, family):
    def ask(tool_choice):
        options = {"tools": OPENAI_TOOLS + TOOLS, "reasoning_effort": "low", "max_tokens": 300}
        choice = serve_family(family).choice(
            messages=cue(family), tool_choice=tool_choice, **options
        )
        message = choice["message"]
        return message["content"], [c["function"]["name"] for c in message.get("tool_calls", [])]

    def only(name):
        tools = [{"type": "function", "function": {"name": name}}]
        return {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": tools}}

    assert ask(only("weather")) == (PROSE, ["weather", "weather"])
    assert "weather" not in ask(only("wait"))[1]
    content, names = ask("none")
    assert not names and content.startswith(PROSE)
    assert not any(mark in content for mark in ["<tool_call>", "tool_calls>", '"name": "weather"'])


def test_arguments_may_come_in_any_order(serve_family):
    properties = dict(reversed(OPENAI_TOOLS[0]["function"]["parameters"]["properties"].items()))
    parameters = {"properties": properties, "required": list(properties)}
    function = {"name": "weather", "parameters": parameters, "strict": True}
    message = serve_family("qwen3.5").choice(
        messages=cue("qwen3.5"), tools=[{"type": "function", "function": function}]
    )["message"]
    assert [json.loads(c["function"]["arguments"]) for c in message["tool_calls"]] == ARGUMENTS


def test_a_reply_may_start_with_properties_of_its_own(tmp_path):
    reply = '{"notes": {"why": "x"}, "total": 1}'
    write_reciter(tmp_path / "model.gguf", {"sum": reply})
    (tmp_path / "chat.jinja").write_text("{{ messages[-1].content }}")
    schema = {"properties": {"total": {"type": "integer"}}, "required": ["total"]}
    with Server(
        tmp_path / "model.gguf", *CPU, "--chat-template", tmp_path / "chat.jinja"
    ) as server:
        messages = [{"role": "user", "content": "Give the total. [[sum]]"}]
        choice = server.choice(messages=messages, response_format=form(schema), max_tokens=40)
        assert choice["message"]["content"] == reply


def test_reasoning_cannot_open_where_the_template_has_none(tmp_path, connect, proto):
    (tmp_path / "chat.jinja").write_text("{{ messages[-1].content }}")
    with Server(TINY, *CPU, "--chat-template", tmp_path / "chat.jinja") as server:
        (think,) = connect(server).Tokenize(proto.TokenizeRequest(text="<think>")).token_ids
        options = {"response_format": form({"const": 1}), "logit_bias": {think: 100}}
        message = server.choice(messages=HELLO, **options)["message"]
        assert json.loads(message["content"]) == 1 and not message.get("reasoning_content")


def linked_node(i):
    onward = {"anyOf": [{"$ref": f"#/$defs/d{(i + 1) % 5000}"}, {"type": "null"}]}
    return {"properties": {f"p{i}": {"type": "string"}, "next": onward}, "required": ["next"]}


LARGEST = {
    "references": {"$ref": "#/$defs/d0", "$defs": {f"d{i}": linked_node(i) for i in range(5000)}},
    "constants": {"anyOf": [{"const": str(i)} for i in range(50_000)]},
    "multiples": {"properties": {f"p{i}": {"multipleOf": 50 + i % 50} for i in range(500)}},
    "length": {"type": "string", "minLength": 1_000_000},
}


@pytest.mark.parametrize("name", LARGEST)
def test_the_largest_schemas_fit_in_100_mib(name):
    with Server(TINY, *CPU, "--ranks", 1, "--context", 512) as server, sparing(server, 100):
        options = {"response_format": form(LARGEST[name]), "n": 128, "max_tokens": 2}
        assert len(server.complete(messages=HELLO, **options)["choices"]) == 128


def overlapping_arrays():
    """Each token of a reply keeps thousands of readings open."""
    definitions = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(12, 912)}
    for i in range(12):
        array = {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}}
        definitions[f"d{i}"] = {"anyOf": [array | {"minItems": 1}, array | {"minItems": 2}]}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {"d912": {"type": "boolean"}}}


def test_overlapping_unions_slow_another_stream_no_more_than_plain_text_does():
    body = {"prompt": "a", "max_tokens": 200, "seed": 1}

    def seconds_beside(**neighbour):
        with ThreadPoolExecutor(1) as pool:
            done = threading.Event()

            def keep_asking():
                while not done.is_set():
                    server.complete(**body, **neighbour)

            asking = pool.submit(keep_asking)
            start = time.monotonic()
            try:
                server.complete(**body, ignore_eos=True)
                return time.monotonic() - start
            finally:
                done.set()
                asking.result()

    costly = form(overlapping_arrays())
    with Server(TINY, *CPU, "--ranks", 1, "--context", 1024) as server:
        plain, beside = [], []
        # Other load can only add time, so the best rounds count.
        while len(plain) < 3 or min(plain) / min(beside) < 0.8:
            assert len(plain) < 30, (plain, beside)
            plain.append(seconds_beside(ignore_eos=True))
            beside.append(seconds_beside(response_format=costly))
        print(f"the stream kept {min(plain) / min(beside):.0%} of its speed")


def test_a_costly_schema_does_not_hold_up_a_stop():
    patterns = {f"p{i}": {"type": "string", "pattern": f"^.{{1,9}}{i}$"} for i in range(9000)}
    with Server(TINY, *CPU, "--context", 512) as server:
        body = {"prompt": "a", "response_format": form({"properties": patterns})}
        with send(server, body):
            assert server.choice(messages=HELLO, max_tokens=1)["finish_reason"]
            assert server.stop() == 0
        assert "p8999" not in server.log
