"""OpenAI's routes. The tiny model's text is noise that is full of broken characters."""

import http.client
import json
import socket

import pytest
from harness import HELLO, TINY_END_TOKENS, parse_events
from scoring import decode

SAMPLED = {"prompt": "Hello", "max_tokens": 200, "seed": 1, "ignore_eos": True}


def joined(chunks, key, empty):
    return sum((choice[key] for chunk in chunks for choice in chunk["choices"]), empty)


def text_of(chunks):
    return "".join(choice["text"] for chunk in chunks for choice in chunk["choices"])


def test_health_and_models(server):
    health = server.request("GET", "/health?probe=1")
    assert (health.status_code, health.json()) == (200, {"status": "ok"})
    assert server.request("HEAD", "/health").status_code == 200
    assert [model["id"] for model in server.request("GET", "/v1/models").json()["data"]] == [
        "qwen3moe"
    ]


def test_a_completion_has_sixteen_tokens_by_default(server):
    reply = server.complete(prompt=[1, 2, 3], ignore_eos=True)
    assert (reply["object"], reply["model"]) == ("text_completion", "qwen3moe")
    assert reply["choices"][0]["finish_reason"] == "length"
    assert "token_ids" not in reply["choices"][0]
    assert reply["usage"] == {
        "prompt_tokens": 3,
        "completion_tokens": 16,
        "total_tokens": 19,
        "prompt_tokens_details": {"cached_tokens": 0},
    }


def test_a_stream_joins_to_the_whole_reply(server):
    body = {**SAMPLED, "return_token_ids": True, "logprobs": 2, "echo": True}
    whole = server.complete(**body)
    (choice,) = whole["choices"]
    *chunks, last = server.stream(**body, stream_options={"include_usage": True})
    assert "\ufffd" in choice["text"] and choice["text"].startswith("Hello")
    assert text_of(chunks) == choice["text"]
    assert joined(chunks, "token_ids", []) == choice["token_ids"]
    for key, values in choice["logprobs"].items():
        assert [x for chunk in chunks for x in chunk["choices"][0]["logprobs"][key]] == values
    reasons = [chunk["choices"][0]["finish_reason"] for chunk in chunks]
    assert reasons == [None] * (len(chunks) - 1) + ["length"]
    assert (last["choices"], last["usage"]) == ([], whole["usage"])


def test_chat_text_is_what_its_tokens_spell(server):
    choice = server.choice(
        messages=HELLO, max_completion_tokens=300, seed=2, logprobs=True, top_logprobs=3
    )
    entries = choice["logprobs"]["content"]
    assert all(len(entry["top_logprobs"]) == 3 for entry in entries)
    spelt = b"".join(bytes(e["bytes"]) for e in entries if not e["token"].startswith("<|"))
    assert choice["message"] == {"role": "assistant", "content": spelt.decode(errors="replace")}


def test_content_parts_and_the_developer_role(server):
    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]
    options = {"max_tokens": 8, "temperature": 0, "logprobs": True}
    assert server.choice(messages=[{"role": "developer", "content": parts}], **options) == (
        server.choice(messages=[{"role": "system", "content": "One\nTwo"}], **options)
    )


def test_scoring_a_prompt(server):
    prompt = "The license applies to this work"
    reply = server.complete(prompt=prompt, max_tokens=0, echo=True, logprobs=1)
    (choice,) = reply["choices"]
    scores = choice["logprobs"]
    assert choice["text"] == "".join(scores["tokens"]) == prompt
    assert len(scores["tokens"]) == reply["usage"]["total_tokens"]
    assert scores["token_logprobs"][0] is None and scores["top_logprobs"][0] is None
    for token, offset in zip(scores["tokens"], scores["text_offset"], strict=True):
        assert prompt[offset:].startswith(token)
    for logprob, top in zip(scores["token_logprobs"][1:], scores["top_logprobs"][1:], strict=True):
        assert logprob <= max(top.values()) < 0

    longer = server.choice(prompt=prompt, max_tokens=1, echo=True, logprobs=1)["logprobs"]
    assert longer["token_logprobs"][:-1] == scores["token_logprobs"]


@pytest.mark.parametrize("extra", [{}, {"echo": True}, {"echo": True, "logprobs": 1}])
def test_one_token_and_no_reply(server, extra):
    reply = server.complete(prompt=[39], max_tokens=0, **extra)
    assert reply["choices"][0]["text"] == ("H" if extra else "")
    assert reply["usage"]["total_tokens"] == 1


def test_a_reply_ends_with_the_context(server):
    reply = server.complete(prompt=[5] * 500, max_tokens=1000, ignore_eos=True)
    assert reply["choices"][0]["finish_reason"] == "length"
    assert reply["usage"]["total_tokens"] == 512


def test_an_end_token_ends_the_reply_and_is_not_text(server):
    body = {"prompt": "Hi", "max_tokens": 500, "temperature": 100, "return_token_ids": True}
    choices = server.complete(**body, seed=0, n=4)["choices"]
    ended = [choice for choice in choices if choice["finish_reason"] == "stop"]
    assert ended
    for choice in ended:
        *tokens, last = choice["token_ids"]
        assert last in TINY_END_TOKENS and not TINY_END_TOKENS & set(tokens)
        assert "<|" not in choice["text"]
        past = server.choice(**body, seed=choice["index"], ignore_eos=True)
        assert len(past["token_ids"]) == 500
        assert past["token_ids"][: len(tokens) + 1] == choice["token_ids"]


@pytest.mark.parametrize("start, length", [(0, 1), (20, 2), (50, 9), (100, 40)])
def test_stop_strings(server, start, length):
    full = server.choice(**SAMPLED, return_token_ids=True)
    stop = full["text"][start : start + length]
    body = {**SAMPLED, "stop": ["never said", stop], "return_token_ids": True}
    reply = server.complete(**body)
    (choice,) = reply["choices"]
    count = reply["usage"]["completion_tokens"]
    assert choice["text"] == full["text"][: full["text"].index(stop)]
    assert choice["finish_reason"] == "stop"
    assert choice["token_ids"] == full["token_ids"][:count] and count < 200
    chunks = server.stream(**body)
    assert (text_of(chunks), joined(chunks, "token_ids", [])) == (
        choice["text"],
        choice["token_ids"],
    )


def test_the_start_of_a_stop_string_is_released_at_the_end(server):
    text = server.choice(**SAMPLED)["text"]
    assert text_of(server.stream(**SAMPLED, stop=text[-5:] + "never said")) == text


def test_seeds(server):
    def draw(**seed):
        return decode(server, [1, 2, 3], 24, temperature=1, **seed)

    assert draw(seed=5) == draw(seed=5) != draw(seed=6)
    assert draw(seed=-1) == draw(seed=2**64 - 1)
    assert draw() != draw()


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}])
def test_filters_leave_the_best_token_and_its_own_log_probability(server, narrow):
    assert decode(server, [7], 24, temperature=2, **narrow) == decode(server, [7], 24)


@pytest.mark.parametrize(
    "penalty", [{"repetition_penalty": 3}, {"presence_penalty": 2}, {"frequency_penalty": 2}]
)
def test_penalties_lessen_repetition(server, penalty):
    plain, penalised = decode(server, [7], 150)[0], decode(server, [7], 150, **penalty)[0]
    assert len(set(penalised)) > len(set(plain))


def test_batches_and_samples(server):
    options = {"max_tokens": 12, "ignore_eos": True}
    reply = server.complete(prompt=[[1, 2], [3, 4, 5]], n=2, seed=9, **options)
    alone = [
        server.choice(prompt=prompt, seed=seed, **options)["text"]
        for prompt in ([1, 2], [3, 4, 5])
        for seed in (9, 10)
    ]
    assert [(c["index"], c["text"]) for c in reply["choices"]] == list(enumerate(alone))
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (5, 48)
    chunks = server.stream(prompt=[[1, 2], [3, 4, 5]], n=2, seed=9, **options)
    for index, text in enumerate(alone):
        assert text_of(c for c in chunks if c["choices"][0]["index"] == index) == text


def test_parameters_that_change_nothing_are_accepted(server):
    harmless = {
        "model": "any",
        "user": "me",
        "tools": [],
        "tool_choice": "none",
        "logit_bias": {},
        "response_format": {"type": "text"},
        "stop": None,
        "top_k": -1,
        "max_tokens": 4.0,
    }
    assert server.choice(messages=HELLO, seed=1, **harmless) == (
        server.choice(messages=HELLO, seed=1, max_tokens=4)
    )


def test_a_connection_carries_many_requests(server):
    connection = http.client.HTTPConnection(*server.http_address, timeout=20)
    connection.connect()
    first_socket = connection.sock
    for stream in (True, False, True):
        body = json.dumps({"prompt": "Hi", "stream": stream}).encode()
        connection.request("POST", "/v1/completions", iter([body[:5], body[5:]]))  # In chunks.
        assert b'"finish_reason":"' in connection.getresponse().read()
    assert connection.sock is first_socket
    connection.close()


def test_http_1_0_and_expect_continue(server):
    body = b'{"prompt": "Hi", "stream": true}'
    head = b"POST /v1/completions HTTP/1.%d\r\nContent-Length: %d\r\n%s\r\n"
    with socket.create_connection(server.http_address, 20) as connection:
        connection.sendall(head % (0, len(body), b"") + body)
        assert parse_events(connection.makefile("rb").read().partition(b"\r\n\r\n")[2])
    with socket.create_connection(server.http_address, 20) as connection:
        connection.sendall(head % (1, len(body), b"Expect: 100-continue\r\n"))
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(body)
        assert connection.recv(100).startswith(b"HTTP/1.1 200")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Of its completions route.
def test_the_openai_client(server):
    openai = pytest.importorskip("openai")
    client = openai.OpenAI(base_url=server.url + "/v1", api_key="unused", max_retries=0)
    options = {"model": client.models.list().data[0].id, "max_tokens": 20, "seed": 3}

    whole = client.chat.completions.create(messages=HELLO, **options)
    *chunks, last = client.chat.completions.create(
        messages=HELLO, stream=True, stream_options={"include_usage": True}, **options
    )
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(c.choices[0].delta.content for c in chunks) == whole.choices[0].message.content
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason
    assert last.usage == whole.usage

    stream = client.completions.create(prompt="Hi", stream=True, **options)
    text = client.completions.create(prompt="Hi", **options).choices[0].text
    assert "".join(chunk.choices[0].text for chunk in stream) == text

    with pytest.raises(openai.BadRequestError) as refusal:
        client.completions.create(prompt=[1] * 600, **options)
    assert refusal.value.code == "context_length_exceeded"
