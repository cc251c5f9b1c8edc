"""How calls reach clients: in pieces, in their order, and never as finished when they are not."""

import json

import pytest
from families import cue, say
from reciter import write_reciter

TEXT = 'START = "<|begin|>"  # Zürich\n' + "print(START)\n" * 20
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}
OPENAI = [{"type": "function", "function": {"name": "save", "parameters": SCHEMA}}]
ANTHROPIC = [{"name": "save", "input_schema": SCHEMA}]


def call(text, name="save", key="text"):
    value = f"<parameter={key}>\n{text}\n</parameter>"
    return f"<tool_call>\n<function={name}>\n{value}\n</function>\n</tool_call>"


QUOTATION = f"A call looks like this:\n```xml\n{call('x')}\n```\nI have not run it."
SCRIPTS = {
    "long": f"Saving.<|pad|>\n{call(TEXT)}",
    "mixed": f"One.\n{call('a')}\nTwo.\n{call('b')}\nDone.",
    "quoted": QUOTATION,
    "patch": call('+ "a"\n- \\b', "patch", "input"),
    "stop": "<think>Task: add.\n</think>\n\nFour. Task: more",
}


@pytest.fixture(scope="module")
def chat(serve_family, tmp_path_factory):
    path = tmp_path_factory.mktemp("reciter") / "calls.gguf"
    write_reciter(path, SCRIPTS)
    return serve_family("qwen3-coder", model=path)


def call_deltas(chunks):
    return [c for chunk in chunks for c in chunk["choices"][0]["delta"].get("tool_calls", [])]


def anthropic(chat, script, **body):
    """The reply's blocks and its stop reason, which must be the same in a stream."""
    body |= {"messages": cue(script), "tools": ANTHROPIC}
    whole = chat.request("POST", "/v1/messages", json=body).json()
    stream = chat.request("POST", "/v1/messages", json=body | {"stream": True}).content.decode()
    blocks = []
    for event in (json.loads(line[6:]) for line in stream.splitlines() if line[:5] == "data:"):
        if event["type"] == "content_block_start":
            blocks.append([event["content_block"].get("name"), ""])
        elif event["type"] == "content_block_delta":
            assert event["index"] == len(blocks) - 1
            blocks[-1][1] += event["delta"].get("text") or event["delta"]["partial_json"]
        elif event["type"] == "message_delta":
            assert event["delta"]["stop_reason"] == whole["stop_reason"]
    assert [name for name, _ in blocks] == [block.get("name") for block in whole["content"]]
    if whole["stop_reason"] == "tool_use":
        streamed = [json.loads(text) if name else text for name, text in blocks]
        assert streamed == [block.get("input") or block["text"] for block in whole["content"]]
    return whole["content"], whole["stop_reason"]


def test_a_control_token_is_spelt_only_in_an_argument(chat):
    message = chat.choice(messages=cue("long"), tools=OPENAI)["message"]
    assert message["content"] == "Saving."
    assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == {"text": TEXT}


def test_the_pieces_of_a_call_join_to_it(chat, proto, connect):
    first, *rest = call_deltas(chat.stream(messages=cue("long"), tools=OPENAI))
    assert (first["function"]["name"], first["type"]) == ("save", "function") and first["id"]
    assert all(piece.keys() == {"index", "function"} for piece in rest)
    arguments = "".join(piece["function"]["arguments"] for piece in [first, *rest])
    assert json.loads(arguments) == {"text": TEXT}

    tools = [{"name": "save", "parameters": json.dumps(SCHEMA)}]
    replies = list(connect(chat).Generate(proto.GenerateRequest(messages=cue("long"), tools=tools)))
    (whole,) = [call for reply in replies for call in reply.tool_calls]
    pieces = [piece for reply in replies for piece in reply.tool_call_deltas]
    assert (pieces[0].id, pieces[0].name) == (whole.id, "save")
    assert "".join(piece.arguments for piece in pieces) == whole.arguments == arguments


def test_a_call_that_is_cut_off_has_arrived_so_far_and_is_not_finished(chat, proto, connect):
    body = {"messages": cue("long"), "tools": OPENAI, "max_tokens": 40}
    choice = chat.choice(**body)
    arguments = choice["message"]["tool_calls"][0]["function"]["arguments"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("Saving.", "length")
    assert (
        "Zürich" in arguments
        and "".join(piece["function"]["arguments"] for piece in call_deltas(chat.stream(**body)))
        == arguments
    )
    with pytest.raises(json.JSONDecodeError):
        json.loads(arguments)

    blocks, reason = anthropic(chat, "long", max_tokens=40)
    assert (blocks[1]["input"], reason) == ({}, "max_tokens")

    request = proto.GenerateRequest(messages=cue("long"), tools=[{"name": "save"}], max_tokens=40)
    replies = list(connect(chat).Generate(request))
    assert any(r.tool_call_deltas for r in replies) and not any(r.tool_calls for r in replies)


def test_anthropics_blocks_keep_the_order_of_texts_and_calls(chat):
    blocks, reason = anthropic(chat, "mixed")
    parts = [block.get("input") or block["text"].strip() for block in blocks]
    assert (parts, reason) == (["One.", {"text": "a"}, "Two.", {"text": "b"}, "Done."], "tool_use")


def test_a_quoted_call_is_text(chat):
    choice = chat.choice(messages=cue("quoted"), tools=OPENAI)
    assert (choice["message"], choice["finish_reason"]) == (say("assistant", QUOTATION), "stop")


def test_a_custom_tool_takes_free_text(chat):
    body = {"messages": cue("patch"), "tools": [{"type": "custom", "custom": {"name": "patch"}}]}
    message = chat.choice(**body)["message"]
    (made,) = message["tool_calls"]
    assert (made["type"], made["custom"]) == ("custom", {"name": "patch", "input": '+ "a"\n- \\b'})
    pieces = call_deltas(chat.stream(**body))
    assert "".join(piece["custom"]["input"] for piece in pieces) == made["custom"]["input"]
    body["messages"] += [message, say("tool", "[[stop]]", tool_call_id=made["id"])]
    assert chat.choice(**body)["message"]["content"] == "Four. Task: more"


def test_stop_strings_wait_for_the_reasoning_to_end(chat):
    message = chat.choice(messages=cue("stop"), stop=["Task:", "\n\n"])["message"]
    assert message == say("assistant", "Four. ", reasoning_content="Task: add.")
