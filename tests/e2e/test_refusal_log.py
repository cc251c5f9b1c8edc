"""A refused request leaves one line, with its route, status and cause, and none of its text."""

import contextlib
import http.client
import socket

import pytest
from harness import CPU, HELLO, TINY, Server, wait_until

grpc = pytest.importorskip("grpc")

SECRET = "Rumpelstiltskin"
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
TEMPLATE = """{% for m in messages %}
{% if m.content.startswith('!') %}{{ raise_exception(m.content[1:]) }}{% endif %}{{ m.content }}
{% endfor %}"""
FORGED = [{"role": "user", "content": f"!{SECRET}\nyoke: error: forged"}]

POSTS = [
    (TEXT, {"prompt": [SECRET, 1.5]}, "400: prompt: of the wrong type or value"),
    (TEXT, {"prompt": SECRET, "top_p": 7}, "400: top_p: out of range"),
    (TEXT, {"prompt": [987654]}, "400: token id: out of range"),
    (TEXT, {"prompt": [1] * 99}, "400: prompt is too long: 99 tokens > 64 maximum"),
    (CHAT, {"messages": FORGED}, "400: the chat template: raised an error"),
    ("/v1/messages", {"messages": FORGED}, "400: the chat template: raised an error"),
    (
        CHAT,
        {"messages": HELLO, "response_format": {"type": SECRET}},
        "400: response_format: not supported",
    ),
    (CHAT, {"messages": HELLO, "logit_bias": {SECRET: 1}}, "400: logit_bias: "),
]

RAW = [
    (f"GET /{SECRET}%0Ayoke: HTTP/1.1\r\n\r\n", "GET (unknown route) failed with 404"),
    (f"{SECRET} /v1/models/{SECRET} HTTP/1.1\r\n\r\n", "HTTP /v1/models/{id} failed with 405"),
    (f"GET /status HTTP/1.1\r\nHost: {SECRET}\r\n\r\n", "GET /status failed with 403: a server"),
    (f"{SECRET}\r\n\r\n", "an HTTP request failed with 400: the request is not valid HTTP"),
    (
        f"POST {TEXT}?{SECRET} HTTP/1.1\r\nContent-Length: 15\r\n\r\n{SECRET}",
        f"POST {TEXT} failed with 400: the body: not valid JSON",
    ),
    (
        f"POST {TEXT} HTTP/1.1\r\nContent-Length: 99999999\r\n\r\n",
        f"POST {TEXT} failed with 413: the body exceeds",
    ),
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "chat.jinja"
    template.write_text(TEMPLATE)
    with Server(TINY, *CPU, "--ranks", 1, "--context", 64, "--chat-template", template) as running:
        yield running


@contextlib.contextmanager
def one_line(server, start):
    before = len(server.log)
    yield
    (line,) = wait_until(lambda: server.log[before:]).splitlines()
    assert line.startswith(f"yoke: {start}") and SECRET not in line and "987654" not in line


@pytest.mark.parametrize("path, body, line", POSTS)
def test_a_bad_body(server, path, body, line):
    with one_line(server, f"POST {path} failed with {line}"):
        assert server.request("POST", path, json=body).status_code == 400


@pytest.mark.parametrize("sent, line", RAW)
def test_a_request_that_reaches_no_model(server, sent, line):
    with one_line(server, line), socket.create_connection(server.http_address, 20) as connection:
        connection.sendall(sent.encode())
        assert connection.recv(10) == b"HTTP/1.1 4"


def test_grpc(server, connect, proto):
    client = connect(server)
    for request, metadata, line in [
        ({"messages": FORGED}, [], "INVALID_ARGUMENT: the chat template"),
        ({"text": SECRET}, [("origin", SECRET)], "PERMISSION_DENIED: a server"),
        ({"text": "a" * 2**24}, [], "RESOURCE_EXHAUSTED: the request is too large"),
    ]:
        with one_line(server, f"gRPC Generate failed with {line}"), pytest.raises(grpc.RpcError):
            list(client.Generate(proto.GenerateRequest(**request), metadata=metadata))


def test_a_flood_is_counted_and_a_served_request_is_not():
    with Server(TINY, *CPU, "--ranks", 1) as server:
        server.complete(prompt="a")
        connection = http.client.HTTPConnection(*server.http_address, timeout=60)
        for _ in range(700):
            connection.request("GET", "/absent")
            connection.getresponse().read()
        assert server.stop() == 0
        assert server.log.count("failed with") == 600
        assert "100 more requests failed" in server.log
