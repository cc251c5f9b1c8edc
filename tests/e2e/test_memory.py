"""No request within the limits may end a server that has little memory to spare."""

import base64
import contextlib
import http.client
import json
import os
import signal
import struct
import zlib

import pytest
from harness import (
    CPU,
    HELLO,
    NO_PROXY,
    ROOT,
    TINY,
    Server,
    memory_mib,
    send,
    sparing,
)

grpc = pytest.importorskip("grpc")

MIB = 2**20
NEARLY_ALL = 16 * MIB - 1000
SHORT = {"prompt": [2], "max_tokens": 4, "ignore_eos": True}
WORDY = {"messages": HELLO, "ignore_eos": True, "logprobs": True, "top_logprobs": 20, "seed": 1}
CHAT, TEXT, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/messages"
IMAGES = ROOT / "tests/data/images"


def zeros(count):
    return "[" + "0," * count + "0]"


def chat(**fields):
    return json.dumps({"messages": HELLO, "max_tokens": 1} | fields, separators=(",", ":"))


def called_with(arguments, calls=1):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return [*HELLO, {"role": "assistant", "tool_calls": [call] * calls}, *HELLO]


def tools(count, properties):
    schema = {"type": "object", "properties": {f"p{i}": {} for i in range(properties)}}
    return [{"name": f"f{i}", "parameters": schema} for i in range(count)]


def following(schema):
    return {"type": "json_schema", "json_schema": {"name": "r", "schema": schema}}


def blank_png(width, height):
    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    header = b"IHDR" + struct.pack(">IIB4x", width, height, 8)
    chunks = [header, b"IDAT" + zlib.compress(bytes((width + 1) * height), 1), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks))


def showing(*files):
    urls = ["data:image/png;base64," + base64.b64encode(file).decode() for file in files]
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": parts}]


BODIES = {
    "one long word": (TEXT, lambda: json.dumps({"prompt": "a" * NEARLY_ALL})),
    "a long message": (
        CHAT,
        lambda: chat(messages=[{"role": "user", "content": "a " * 8_000_000}]),
    ),
    # A JSON tree of these fits, but not twice.
    "2 million numbers": (TEXT, lambda: f'{{"prompt": "a", "x": [{zeros(2_000_000)}, 0]}}'),
    "8 million tokens": (TEXT, lambda: f'{{"prompt": {zeros(8_000_000)}}}'),
    "500,000 parts": (CHAT, lambda: chat(x=[{"k" * 20: []}] * 166_000)),
    "50,000 messages": (
        MESSAGES,
        lambda: chat(messages=[HELLO[0] | {"content": "a" * 290}] * 50_000),
    ),
    "1,024 tools": (CHAT, lambda: chat(tools=[{"function": tool} for tool in tools(1024, 230)])),
    "1,024 calls": (CHAT, lambda: chat(messages=called_with(f'{{"a":{zeros(7000)}}}', 1024))),
    "128 prompts": (TEXT, lambda: json.dumps({"prompt": ["a" * 130_000] * 128})),
    "a wide schema": (
        CHAT,
        lambda: chat(response_format=following(tools(1, 60_000)[0]["parameters"])),
    ),
    "30,000 constants": (
        CHAT,
        lambda: chat(response_format=following({"enum": [f"{i:x<28}" for i in range(30_000)]})),
    ),
    "1,024 strict tools": (
        CHAT,
        lambda: chat(tools=[{"function": tool | {"strict": True}} for tool in tools(1024, 60)]),
    ),
    "scoring a full context": (
        TEXT,
        lambda: json.dumps({"prompt": [1] * 1000, "n": 8, "echo": True, "logprobs": 20}),
    ),
    "a large image": (CHAT, lambda: chat(messages=showing(blank_png(8192, 6144)))),
    "tokenizing": (
        "/tokenize",
        lambda: json.dumps({"content": "~" * 4 * MIB, "with_pieces": True}),
    ),
    "detokenizing": ("/detokenize", lambda: f'{{"tokens": {zeros(3_000_000)}}}'),
}

# A method and its request.
CALLS = {
    "8 million empty messages": ("Generate", lambda _: b"\x0a\x00" * (NEARLY_ALL // 2)),
    "16 million tokens": ("Generate", lambda p: p.GenerateRequest(token_ids=bytes(NEARLY_ALL))),
    "tokenizing": ("Tokenize", lambda p: p.TokenizeRequest(text="~" * 7 * MIB)),
    "numbers in a call": (
        "Generate",
        lambda p: p.GenerateRequest(
            messages=[
                *HELLO,
                {
                    "role": "assistant",
                    "tool_calls": [{"name": "f", "arguments": f'{{"a":{zeros(2_000_000)}}}'}],
                },
            ]
        ),
    ),
}


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    """A server that takes tools and images."""
    template = tmp_path_factory.mktemp("template") / "chat.jinja"
    source = (ROOT / "tests/data/templates/families.jinja").read_text()
    template.write_text("{% set family = 'qwen3.5' %}" + source)
    options = ["--mmproj", IMAGES / "mmproj-F16.gguf", "--image-tokens", 96, "--context", 1024]
    model = IMAGES / "qwen35moe.gguf"
    with Server(model, *CPU, "--ranks", 1, *options, "--chat-template", template) as running:
        yield running


@pytest.mark.parametrize("name", BODIES)
def test_an_http_request_is_served_or_refused(seeing, name):
    path, make_body = BODIES[name]
    body = make_body()
    with sparing(seeing, 100):
        reply = seeing.request("POST", path, data=body)
    assert reply.status_code in (200, 400, 503), reply.text
    assert (reply.status_code == 503) == (b"no memory" in reply.content)


@pytest.mark.parametrize("name", CALLS)
def test_a_grpc_request_is_served_or_refused(seeing, proto, name):
    method, make_request = CALLS[name]
    request = make_request(proto)
    data = request if isinstance(request, bytes) else request.SerializeToString()
    options = [*NO_PROXY, ("grpc.max_receive_message_length", -1)]
    with grpc.insecure_channel(seeing.grpc, options) as channel, sparing(seeing, 100):
        call = channel.unary_stream(f"/yoke.v1.Inference/{method}")(data)
        with contextlib.suppress(grpc.RpcError):
            list(call)
    assert call.code().name in ("OK", "INVALID_ARGUMENT", "OUT_OF_RANGE", "UNAVAILABLE")
    assert (call.code().name == "UNAVAILABLE") == ("no memory" in (call.details() or ""))


@pytest.mark.parametrize("compression", ["Gzip", "Deflate"])
def test_a_compressed_grpc_request_has_the_same_limit(server, connect, proto, compression):
    client, options = connect(server), {"compression": grpc.Compression[compression]}
    request = proto.TokenizeRequest(text="a b " * 50_000)
    assert client.Tokenize(request, **options) == client.Tokenize(request)
    with sparing(server, 100), pytest.raises(grpc.RpcError) as error:
        client.Tokenize(proto.TokenizeRequest(text="a" * 120 * MIB), **options)
    assert error.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


@pytest.mark.parametrize("name", ["50,000 messages", "a wide schema"])
def test_a_large_request_gives_its_memory_back(seeing, name):
    path, make_body = BODIES[name]
    served = json.dumps({"content": "a " * 500_000})
    with sparing(seeing, 100):
        seeing.request("POST", path, data=make_body())
        assert seeing.request("POST", "/tokenize", data=served).status_code == 200


def test_samples_share_their_grammar(seeing):
    body = chat(n=128, response_format=following({"type": "string", "minLength": 1_000_000}))
    with sparing(seeing, 100):
        assert len(seeing.request("POST", CHAT, data=body).json()["choices"]) == 128


def test_many_samples_take_less_memory_than_their_reply():
    with Server(TINY, *CPU, "--ranks", 1, "--context", 512) as server:
        before = memory_mib(server.process.pid, "VmRSS")
        with sparing(server, 100):
            reply = server.post(WORDY | {"n": 128, "max_tokens": 250})
        assert len(reply.content) > 40 * MIB and "Content-Length" not in reply.headers
        assert (memory_mib(server.process.pid, "VmHWM") - before) * MIB < len(reply.content) / 2
        whole = reply.json()
        assert [choice["index"] for choice in whole["choices"]] == list(range(128))
        assert whole["usage"]["completion_tokens"] == 128 * 250
        last = server.choice(**WORDY | {"max_tokens": 250, "seed": 128})
        assert whole["choices"][127] == last | {"index": 127}


@pytest.mark.parametrize("max_queue, queued", [(256, 2), (0, 0)])
def test_a_request_holds_few_places_in_the_queue(max_queue, queued):
    with Server(TINY, *CPU, "--ranks", 1, "--parallel", 2, "--max-queue", max_queue) as server:
        with send(server, SHORT | {"n": 128, "max_tokens": 8000}):
            server.await_requests(running=2, queued=queued)
        server.await_requests(running=0)
        chunks = server.stream(**SHORT | {"prompt": [[1], [2, 3]], "n": 64})
        ended = [c["index"] for chunk in chunks for c in chunk["choices"] if c["finish_reason"]]
        assert sorted(ended) == list(range(128))


@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_last_prompt_is_refused_before_any_reply(server, stream):
    for last in ([1] * 600, [10**6]):
        reply = server.post(SHORT | {"prompt": [[1]] * 127 + [last], "stream": stream})
        assert reply.status_code == 400


def test_a_large_reply_that_fails_is_broken_off():
    options = ["--ranks", 1, "--parallel", 2, "--context", 512, "--max-restarts", 0]
    with Server(TINY, *CPU, *options) as server:
        connection = http.client.HTTPConnection(*server.http_address, timeout=300)
        connection.request("POST", CHAT, json.dumps(WORDY | {"n": 128, "max_tokens": 400}))
        response = connection.getresponse()
        assert response.status == 200
        os.kill(server.workers()[0], signal.SIGKILL)
        with pytest.raises(http.client.IncompleteRead):
            response.read()
        server.await_log("POST /v1/chat/completions failed with 50")
