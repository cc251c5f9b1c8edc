"""A bad request gets a 4xx that names the cause, and disturbs no other."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import HELLO
from scoring import decode

TOOL = {"type": "function", "function": {"name": "f"}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}

# A body, and what the error must say.
BAD_FIELDS = [
    ({}, "prompt is required"),
    ({"prompt": ""}, "empty"),
    ({"prompt": []}, "empty"),
    ({"prompt": 5}, "prompt must be"),
    ({"prompt": [1, "a"]}, "prompt[1] must be a token id"),
    ({"prompt": [1.5]}, "1.5"),
    ({"prompt": [2**32 + 1]}, "4294967297"),
    ({"prompt": [1, 512]}, "512 at index 1"),
    ({"prompt": [-1], "echo": True, "logprobs": 1}, "-1"),
    ({"prompt": [[1], [512]], "stream": True}, "512"),
    ({"prompt": [1] * 513}, "prompt is too long: 513 tokens > 512 maximum"),
    ({"prompt": [1] * 512}, "512 tokens > 511 maximum"),
    ({"prompt": "word " * 50_000, "stream": True}, "context length is 512"),
    ({"prompt": ["a"] * 129}, "limit is 128"),
    ({"prompt": "a", "n": 0}, "n must be"),
    ({"prompt": "a", "max_tokens": -3}, "max_tokens"),
    ({"prompt": "a", "max_tokens": "5"}, "max_tokens must be an integer"),
    ({"prompt": "a", "temperature": -1}, "temperature"),
    ({"prompt": "a", "temperature": 1e300}, "temperature"),
    ({"prompt": "a", "top_p": 1.5}, "top_p"),
    ({"prompt": "a", "top_k": -2}, "top_k"),
    ({"prompt": "a", "repetition_penalty": 0}, "repetition_penalty"),
    ({"prompt": "a", "seed": "x"}, "seed"),
    ({"prompt": "a", "stream": "yes"}, "stream must be true or false"),
    ({"prompt": "a", "stream_options": 1}, "stream_options must be an object"),
    ({"prompt": "a", "logprobs": 21}, "logprobs must be from 0 to 20"),
    ({"prompt": "a", "stop": [1]}, "stop[0]"),
    ({"prompt": "a", "stop": ["s"] * 65}, "limit is 64"),
    ({"prompt": "a", "stop": "s" * 1025}, "limit is 1024"),
    ({"prompt": "a", "logit_bias": {"one": 5}}, "logit_bias must map token ids"),
    ({"prompt": "a", "logit_bias": {"1": 101}}, "logit_bias"),
    ({"prompt": "a", "top_n_sigma": 1}, "top_n_sigma is not supported"),
    ({"prompt": "a", "samplers": ["top_k"]}, "samplers is not supported"),
    ({"prompt": "a", "lora": [{"id": 0, "scale": 1}]}, "lora is not supported"),
    ({"prompt": "a", "repeat_penalty": 1.1, "repeat_last_n": 64}, "repeat_last_n is not"),
    ({"messages": HELLO, "verbosity": "low"}, "verbosity is not supported"),
    ({"messages": HELLO, "add_generation_prompt": False}, "only with continue_final_message"),
    ({"messages": [{"role": "narrator", "content": "Hi"}]}, 'messages[0].role is "narrator"'),
    ({"prompt": "a", "suffix": "b"}, "suffix is not supported"),
    ({"prompt": "a", "best_of": 2}, "best_of is not supported"),
    ({"messages": HELLO * 50_001}, "limit is 50000"),
    ({"messages": []}, "messages must be"),
    ({"messages": ["Hi"]}, "messages[0] must be an object"),
    ({"messages": [{"content": "Hi"}]}, "messages[0].role is required"),
    ({"messages": [{"role": "user"}]}, "messages[0].content is required"),
    ({"messages": [{"role": "user", "content": {"a": 1}}]}, "messages[0].content must be"),
    ({"messages": [{"role": "user", "content": [IMAGE]}]}, "image_url"),
    ({"messages": [{"role": "assistant", "tool_calls": [TOOL]}]}, "tool_calls is not supported"),
    ({"messages": HELLO, "tools": [TOOL]}, "tools is not supported"),
    ({"messages": HELLO, "tools": [{"type": "mcp"}]}, 'tools[0].type is "mcp"'),
    ({"messages": HELLO, "tools": [{"function": {}}]}, "tools[0].function.name is required"),
    ({"messages": HELLO, "functions": [TOOL]}, "functions is not supported"),
    ({"messages": HELLO, "tool_choice": "required"}, "tool_choice"),
    ({"messages": HELLO, "response_format": {"type": "regex"}}, "response_format.type"),
    ({"messages": HELLO, "response_format": {"type": "json_schema"}}, "json_schema is required"),
    ({"messages": HELLO, "top_logprobs": 2}, "top_logprobs needs logprobs"),
    ({"messages": HELLO, "chat_template_kwargs": []}, "chat_template_kwargs must be an object"),
    ({"messages": HELLO, "chat_template_kwargs": {"a": "b" * 70_000}}, "limit is 65536"),
]
BAD_BODIES = [
    (b"", "not valid JSON"),
    (b'{"prompt": "a"', "not valid JSON"),
    (b'{"prompt": "\xff"}', "UTF-8"),
    (b'{"prompt": "a", "top_p": NaN}', "not valid JSON"),
    (b'{"prompt": "a", "top_p": 1e999}', "not valid JSON"),
    (b'{"prompt": "' + b"a" * 100_000, "not valid JSON"),
    (b"[" + b"{}," * 500_000 + b"{}]", "more than 500000"),
    (b"[]", "must be a JSON object"),
    (b'{"prompt": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", "deeper than 64"),
]


@pytest.fixture(scope="module", autouse=True)
def bystander(server):
    """A client that runs beside all of these tests, and must always get the same reply."""
    expected, done = decode(server, [1, 2, 3], 100), threading.Event()

    def repeat():
        while not done.is_set():
            assert decode(server, [1, 2, 3], 100) == expected

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(repeat)
        yield
        done.set()
        running.result()


def assert_refused(reply, status, message):
    assert reply.status_code == status
    error = reply.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert error["type"] == "invalid_request_error"
    assert message in error["message"] and len(error["message"]) < 300


@pytest.mark.parametrize("body, message", BAD_FIELDS, ids=[message for _, message in BAD_FIELDS])
def test_bad_fields(server, body, message):
    assert_refused(server.post(body), 400, message)


@pytest.mark.parametrize("body, message", BAD_BODIES, ids=[message for _, message in BAD_BODIES])
def test_bad_json(server, body, message):
    assert_refused(server.request("POST", "/v1/completions", data=body), 400, message)


def test_the_error_names_the_parameter(server):
    assert server.post({"messages": HELLO, "tools": [TOOL]}).json()["error"]["param"] == "tools"


def test_brackets_in_a_string_are_not_nesting(server):
    assert server.post({"prompt": '\\"' + "[" * 100, "max_tokens": 1}).status_code == 200


def test_oversized_requests(server):
    body = b" " * (17 << 20)
    assert_refused(server.request("POST", "/v1/completions", data=body), 413, "16777216")
    chunks = iter([body[: 1 << 20]] * 17)
    assert_refused(server.request("POST", "/v1/completions", data=chunks), 413, "16777216")
    assert_refused(server.request("GET", "/health", headers={"A": "b" * 70_000}), 431, "65536")


def test_wrong_routes(server):
    assert_refused(server.request("GET", "/v2"), 404, "/v1/completions")
    assert_refused(server.request("GET", "/v1/completions"), 405, "POST")
    assert_refused(server.request("POST", "/health"), 405, "GET")


def test_bytes_that_are_not_http(server):
    with socket.create_connection(server.http_address, 20) as connection:
        connection.sendall(b"\x16\x03\x01 hello\r\n\r\n")
        head, _, body = connection.makefile("rb").read().partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 400")
    assert "not valid HTTP" in json.loads(body)["error"]["message"]


def test_unfinished_requests_hold_up_nobody(server):
    connections = [socket.create_connection(server.http_address, 20) for _ in range(50)]
    for connection in connections:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nContent-Length: 100\r\n\r\n{")
    assert server.request("GET", "/health").status_code == 200
    for connection in connections:
        connection.close()
