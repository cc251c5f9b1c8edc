"""OpenAI's Responses API, through the official client and its types."""

import json

import pytest
from families import ANSWER, ARGUMENTS, PROSE, REASONING, SCHEMA, TOOL, cue, say

openai = pytest.importorskip("openai")
pydantic = pytest.importorskip("pydantic")
types = pytest.importorskip("openai.types.responses")

TOOLS = [{"type": "function", "parameters": SCHEMA, "strict": False} | TOOL]


@pytest.fixture(scope="module")
def chat(serve_family):
    return serve_family("qwen3")


@pytest.fixture
def client(chat):
    return openai.OpenAI(base_url=chat.url + "/v1", api_key="unused", max_retries=0)


def post(chat, **body):
    return chat.request("POST", "/v1/responses", json={"model": "any"} | body)


def without_ids(items):
    return [{k: v for k, v in item.items() if k not in ("id", "call_id")} for item in items]


def respond(chat, **body):
    """The response and the events of a stream, which must agree with the whole response."""
    whole = post(chat, **body).json()
    types.Response.model_validate(whole)
    lines = post(chat, **body, stream=True).content.decode().splitlines()
    events = [json.loads(line[6:]) for line in lines if line.startswith("data: ")]
    for event in events:
        pydantic.TypeAdapter(types.ResponseStreamEvent).validate_python(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert (events[0]["type"], events[-1]["type"]) == (
        "response.created",
        "response." + whole["status"],
    )
    streamed = events[-1]["response"]
    assert without_ids(streamed["output"]) == without_ids(whole["output"])
    for item in streamed["output"]:
        deltas = [e["delta"] for e in events if "delta" in e and e["item_id"] == item["id"]]
        texts = [part["text"] for part in item.get("content", [])]
        assert "".join(deltas) == "".join(texts) + item.get("arguments", item.get("input", ""))
    return streamed, events


def results(response):
    calls = [item for item in response["output"] if item["type"] == "function_call"]
    return [
        {"type": "function_call_output", "call_id": call["call_id"], "output": "[[answer]]"}
        for call in calls
    ]


def test_a_reply_with_reasoning_text_and_calls(chat):
    response, events = respond(chat, input="[[qwen3]]", tools=TOOLS)
    reasoning, message, *calls = response["output"]
    assert (reasoning["content"][0]["text"], message["content"][0]["text"]) == (REASONING, PROSE)
    assert [json.loads(call["arguments"]) for call in calls] == ARGUMENTS
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == response["output"]
    usage = response["usage"]
    assert 0 < usage["output_tokens_details"]["reasoning_tokens"] < usage["output_tokens"] / 2


def test_every_way_of_continuing_gives_the_prompt_of_a_chat(chat):
    first = post(chat, input="[[qwen3]]", tools=TOOLS, instructions="Forgotten.").json()
    options = {"tools": TOOLS, "instructions": "Be brief."}
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    replies = [
        post(chat, **options, input=results(first), previous_response_id=first["id"]).json(),
        post(chat, **options, input=[*cue("qwen3"), *first["output"], *results(first)]).json(),
        post(chat, **options, input=[*cue("qwen3"), *references, *results(first)]).json(),
    ]
    tools = [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}]
    message = chat.choice(messages=cue("qwen3"), tools=tools)["message"]
    messages = [
        say("system", "Be brief."),
        *cue("qwen3"),
        message,
        *[say("tool", "[[answer]]")] * 2,
    ]
    expected = chat.complete(messages=messages, tools=tools)["usage"]["prompt_tokens"]
    for reply in replies:
        assert reply["output"][0]["content"][0]["text"] == ANSWER
        assert reply["usage"]["input_tokens"] == expected


def test_the_clients_own_stream_and_parser(client):
    with client.responses.stream(model="any", input="[[qwen3]]", tools=TOOLS) as stream:
        assert stream.get_final_response().output_text == PROSE
    form = {"type": "json_schema", "name": "n", "schema": {"enum": ["only"]}}
    reply = client.responses.create(input="[[answer]]", text={"format": form})
    assert json.loads(reply.output_text) == "only"


def test_a_call_that_is_cut_off_is_incomplete(chat):
    tokens = post(chat, input="[[qwen3]]", tools=TOOLS).json()["usage"]["output_tokens"]
    response, _ = respond(chat, input="[[qwen3]]", tools=TOOLS, max_output_tokens=tokens - 7)
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert [item["status"] for item in response["output"]] == ["completed"] * 3 + ["incomplete"]


def test_custom_tools_and_namespaces(serve_family, tmp_path):
    script = (
        '<tool_call>{"name": "files__patch", "arguments": {"input": "+ \\"a\\"\\n- b c d e f"}}'
    )
    pytest.importorskip("reciter").write_reciter(tmp_path / "patch.gguf", {"patch": script})
    chat = serve_family("qwen3", model=tmp_path / "patch.gguf")
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    patch = {"type": "custom", "name": "patch", "format": grammar}
    space = {"type": "namespace", "name": "files", "description": "", "tools": [patch]}
    body = {"input": "[[patch]]", "tools": [space, {"type": "web_search"}]}
    response, _ = respond(chat, **body)
    call = {"name": "patch", "namespace": "files", "input": '+ "a"\n- b c d e f'}
    assert without_ids(response["output"]) == [
        {"type": "custom_tool_call", "status": "completed"} | call
    ]
    _, events = respond(chat, **body, max_output_tokens=response["usage"]["output_tokens"] - 3)
    assert "response.output_item.done" not in [event["type"] for event in events]


def test_a_response_that_is_not_kept_gets_a_404(chat, client):
    unstored = post(chat, input="[[answer]]", store=False).json()
    with pytest.raises(openai.NotFoundError, match="previous_response_id was not found"):
        client.responses.create(input="Hi", previous_response_id=unstored["id"])
    assert post(chat, input=[{"id": unstored["output"][0]["id"]}]).status_code == 404


def test_the_store_forgets_the_least_recently_used(chat):
    def store():
        large = say("user", "[[answer]]", padding="x" * (14 << 20))
        return post(chat, input=[large], max_output_tokens=1).json()["id"]

    def is_kept(response):
        return post(chat, input="Hi", previous_response_id=response, max_output_tokens=1).ok

    used, unused = store(), store()
    assert is_kept(used)
    for _ in range(3):
        store()
    assert (is_kept(unused), is_kept(used)) == (False, True)


@pytest.mark.parametrize(
    "body, message",
    [
        ({"input": None}, "input is required"),
        ({"input": 5}, "input must be"),
        ({"input": [{"role": "user"}]}, "input[0].content is required"),
        ({"background": True}, "background is not supported"),
        ({"tools": [{"type": "local_shell"}]}, 'tools[0].type is "local_shell"'),
        ({"input": "a" * 9000}, "prompt is too long"),
    ],
)
def test_refusals(chat, body, message):
    reply = post(chat, **{"input": "Hi", "stream": True} | body)
    assert reply.status_code == 400 and message in reply.json()["error"]["message"]
