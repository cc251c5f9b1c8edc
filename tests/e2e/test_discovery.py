"""What clients ask before they generate: the model, its context, and its tokens."""

import pytest
from harness import CPU, HELLO, TINY, Server

TEXT = "Zürich ☔ <|im_end|>"


def post(server, path, **body):
    reply = server.request("POST", path, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def test_the_model_and_its_context(server):
    (model,) = server.request("GET", "/v1/models").json()["data"]
    assert model["id"] == model["display_name"] == "qwen3moe"
    assert model["max_model_len"] == model["context_length"] == model["max_input_tokens"] == 512
    for name in ("qwen3moe", "any/other", "any%2Fother"):
        assert server.request("GET", f"/v1/models/{name}").json() == model


def test_the_official_clients_read_the_model(server):
    openai, anthropic = pytest.importorskip("openai"), pytest.importorskip("anthropic")
    strict = {"api_key": "unused", "max_retries": 0, "_strict_response_validation": True}
    for client in (
        openai.OpenAI(base_url=server.url + "/v1", **strict),
        anthropic.Anthropic(base_url=server.url, **strict),
    ):
        (model,) = client.models.list()
        assert model.id == "qwen3moe" and client.models.retrieve(model.id) == model


def test_an_alias():
    with Server(TINY, *CPU, "--ranks", 1, "--alias", "team/coder") as server:
        assert server.request("GET", "/v1/models").json()["data"][0]["id"] == "team/coder"
        assert server.complete(prompt="a")["model"] == server.status()["model"] == "team/coder"


def test_tokens_and_back(server, connect, proto):
    tokens = list(connect(server).Tokenize(proto.TokenizeRequest(text=TEXT)).token_ids)
    expected = {"tokens": tokens, "count": len(tokens), "max_model_len": 512, "token_strs": None}
    assert post(server, "/tokenize", content=TEXT) == expected
    assert post(server, "/tokenize", prompt=TEXT) == expected
    assert post(server, "/tokenize", content="")["tokens"] == []
    assert post(server, "/detokenize", tokens=tokens) == {"content": TEXT, "prompt": TEXT}

    plain = post(server, "/tokenize", content=TEXT, parse_special=False)["tokens"]
    assert tokens[-1] not in plain and post(server, "/detokenize", tokens=plain)["content"] == TEXT
    strings = post(server, "/tokenize", prompt=TEXT, return_token_strs=True)["token_strs"]
    assert len(strings) == len(tokens) and strings[-1] == "<|im_end|>"
    entries = post(server, "/tokenize", content=TEXT, with_pieces=True)["tokens"]
    assert [entry["id"] for entry in entries] == tokens
    pieces = [entry["piece"] for entry in entries]
    assert b"".join(p.encode() if isinstance(p, str) else bytes(p) for p in pieces) == TEXT.encode()


def test_messages_give_the_prompt_of_a_chat(server, connect, proto):
    expected = connect(server).Tokenize(proto.TokenizeRequest(messages=HELLO))
    assert post(server, "/apply-template", messages=HELLO) == {"prompt": expected.text}
    assert post(server, "/tokenize", messages=HELLO)["tokens"] == list(expected.token_ids)
    too_long = [{"role": "user", "content": "a " * 1000}]
    assert post(server, "/tokenize", messages=too_long)["count"] > 512


@pytest.mark.parametrize(
    "path, body, parameter",
    [
        ("/tokenize", {}, "content"),
        ("/tokenize", {"prompt": 1}, "prompt"),
        ("/tokenize", {"content": "a", "messages": HELLO}, "content"),
        ("/detokenize", {}, "tokens"),
        ("/detokenize", {"tokens": [1, 10**6]}, "tokens[1]"),
        ("/detokenize", {"tokens": ["a"]}, "tokens[0]"),
        ("/apply-template", {"prompt": "a"}, "messages"),
    ],
)
def test_a_bad_body(server, path, body, parameter):
    reply = server.request("POST", path, json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, parameter)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "path", ["/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"]
)
def test_an_overflow_is_worded_alike_on_every_route(server, path, stream):
    text = "a " * 1000
    prompt = {"/v1/completions": {"prompt": text}, "/v1/responses": {"input": text}}
    body = prompt.get(path, {"messages": [{"role": "user", "content": text}]})
    reply = server.request("POST", path, json=body | {"stream": stream})
    assert reply.status_code == 400
    assert reply.json()["error"]["message"].startswith("prompt is too long: ")
