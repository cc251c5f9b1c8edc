"""Tools and reasoning through the official clients, from a model that recites."""

import json

import pytest
from families import (
    ANSWER,
    ANTHROPIC_TOOLS,
    ARGUMENTS,
    GRPC_TOOLS,
    OPENAI_TOOLS,
    PROSE,
    PUBLISHED,
    REASONING,
    SCRIPTS,
    cue,
    reasoning_of,
    say,
)

openai = pytest.importorskip("openai")
streaming = pytest.importorskip("openai.lib.streaming.chat")
anthropic = pytest.importorskip("anthropic")

RESULT = "[[answer]]"  # The model answers only if a result reaches its prompt.


@pytest.fixture(params=PUBLISHED)
def family(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["ours", "published"])
def chat(request, family, serve_family):
    return serve_family(family, published=request.param)


@pytest.fixture
def qwen(serve_family):
    return serve_family("qwen3")


def summary(message):
    """Of a message as the openai client gives it."""
    calls = [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or []]
    return getattr(message, "reasoning_content", ""), message.content, calls


def test_a_round_trip_with_openai(chat, family):
    client = openai.OpenAI(base_url=chat.url + "/v1", api_key="unused", max_retries=0)
    options = {"model": "any", "tools": OPENAI_TOOLS, "reasoning_effort": "low"}

    def ask(messages):
        state = streaming.ChatCompletionStreamState()
        for chunk in client.chat.completions.create(messages=messages, stream=True, **options):
            state.handle_chunk(chunk)
        (streamed,) = state.get_final_completion().choices
        (whole,) = client.chat.completions.create(messages=messages, **options).choices
        assert summary(streamed.message) == summary(whole.message)
        assert streamed.finish_reason == whole.finish_reason
        return streamed.message, streamed.finish_reason

    message, reason = ask(cue(family))
    assert summary(message) == (reasoning_of(family), PROSE, [("weather", a) for a in ARGUMENTS])
    assert reason == "tool_calls" and len({call.id for call in message.tool_calls}) == 2
    results = [say("tool", RESULT, tool_call_id=call.id) for call in message.tool_calls]
    message, reason = ask([*cue(family), message, *results])
    assert (summary(message), reason) == (("", ANSWER, []), "stop")


def test_a_round_trip_with_anthropic(chat, family):
    client = anthropic.Anthropic(base_url=chat.url, api_key="unused", max_retries=0)
    options = {"model": "any", "tools": ANTHROPIC_TOOLS, "thinking": {"type": "adaptive"}}
    options["system"] = [{"type": "text", "text": "Be brief."}]

    def blocks(message):
        return [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]

    def ask(messages):
        with client.messages.stream(messages=messages, max_tokens=500, **options) as stream:
            streamed = stream.get_final_message()
        whole = client.messages.create(messages=messages, max_tokens=500, **options)
        assert (blocks(streamed), streamed.stop_reason) == (blocks(whole), whole.stop_reason)
        count = client.messages.count_tokens(messages=messages, **options).input_tokens
        for usage in (streamed.usage, whole.usage):
            assert usage.input_tokens + usage.cache_read_input_tokens == count
            assert usage.output_tokens == whole.usage.output_tokens > 0
        return streamed

    message = ask(cue(family))
    thinking = {"type": "thinking", "thinking": REASONING, "signature": "unsigned"}
    assert blocks(message) == [
        *([thinking] if reasoning_of(family) else []),
        {"type": "text", "text": PROSE},
        *({"type": "tool_use", "name": "weather", "input": a} for a in ARGUMENTS),
    ]
    assert message.stop_reason == "tool_use"
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
        for call in message.content[-2:]
    ]
    message = ask([*cue(family), say("assistant", message.content), say("user", results)])
    assert blocks(message) == [{"type": "text", "text": ANSWER}]
    assert message.stop_reason == "end_turn"


def test_a_round_trip_with_grpc(chat, family, proto, connect):
    options = {"tools": GRPC_TOOLS, "chat_template_kwargs": '{"enable_thinking": true}'}

    def ask(messages):
        reply = proto.Message(role="assistant")
        for response in connect(chat).Generate(proto.GenerateRequest(messages=messages, **options)):
            reply.reasoning += response.reasoning
            reply.content += response.text
            reply.tool_calls.extend(response.tool_calls)
        return reply, response.finish_reason

    reply, reason = ask(cue(family))
    assert (reply.reasoning, reply.content) == (reasoning_of(family), PROSE)
    assert [json.loads(call.arguments) for call in reply.tool_calls] == ARGUMENTS
    assert reason == proto.FINISH_REASON_TOOL_CALLS
    results = [say("tool", RESULT, tool_call_id=call.id) for call in reply.tool_calls]
    reply, reason = ask([*cue(family), reply, *results])
    assert (reply.content, reason) == (ANSWER, proto.FINISH_REASON_END_TOKEN)


def test_a_call_in_unclosed_reasoning_is_returned_once(qwen):
    choice = qwen.choice(messages=cue("unclosed"), tools=OPENAI_TOOLS)
    message = choice["message"]
    assert (message["reasoning_content"], message["content"]) == (REASONING, None)
    assert [json.loads(c["function"]["arguments"]) for c in message["tool_calls"]] == ARGUMENTS
    assert choice["finish_reason"] == "tool_calls"


def test_a_broken_call_is_no_text_and_does_not_pass_for_finished(qwen):
    choice = qwen.choice(messages=cue("broken"), tools=OPENAI_TOOLS)
    (call,) = choice["message"]["tool_calls"]
    assert call["function"] == {"name": "weather", "arguments": '{"city":'}
    assert (choice["message"]["content"], choice["finish_reason"]) == (None, "stop")


def test_no_parallel_calls(qwen):
    choice = qwen.choice(messages=cue("qwen3"), tools=OPENAI_TOOLS, parallel_tool_calls=False)
    assert (len(choice["message"]["tool_calls"]), choice["finish_reason"]) == (1, "tool_calls")


def test_without_tools_nothing_is_a_call(qwen):
    choice = qwen.choice(messages=cue("qwen3"))
    assert SCRIPTS["qwen3"].endswith("</think>\n\n" + choice["message"]["content"])


def test_a_completion_keeps_its_tags(qwen):
    assert qwen.choice(prompt="[[qwen3]]", max_tokens=500)["text"] == SCRIPTS["qwen3"]
