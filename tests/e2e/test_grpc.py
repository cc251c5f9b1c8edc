"""yoke.v1.Inference through a generated client and through grpcurl."""

import json
import shutil
import subprocess

import pytest
from harness import CPU, HEALTH, HELLO, NO_PROXY, TINY, Server

grpc = pytest.importorskip("grpc")

RENDERED = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
OPTIONS = {"max_tokens": 30, "ignore_eos": True, "sampling": {"seed": 4}}


def http_reply(server):
    return server.choice(
        messages=HELLO, max_tokens=30, ignore_eos=True, seed=4, return_token_ids=True
    )


def test_messages_text_and_ids_give_the_reply_that_http_gives(server, proto, connect):
    client, expected = connect(server), http_reply(server)
    tokenized = client.Tokenize(proto.TokenizeRequest(messages=HELLO))
    assert tokenized.text == RENDERED
    assert client.Tokenize(proto.TokenizeRequest(text=RENDERED)) == tokenized
    for prompt in ({"messages": HELLO}, {"text": RENDERED}, {"token_ids": tokenized.token_ids}):
        *earlier, last = responses = list(
            client.Generate(proto.GenerateRequest(**prompt, **OPTIONS))
        )
        assert "".join(response.text for response in responses) == expected["message"]["content"]
        assert [t for response in responses for t in response.token_ids] == expected["token_ids"]
        assert not any(r.finish_reason or r.HasField("usage") for r in earlier)
        assert last.finish_reason == proto.FINISH_REASON_LENGTH
        assert last.usage == proto.Usage(
            prompt_tokens=len(tokenized.token_ids),
            cached_tokens=len(tokenized.token_ids) - 1,
            completion_tokens=30,
        )


def test_scoring(server, proto, connect):
    request = proto.GenerateRequest(messages=HELLO, max_tokens=0, echo=True, logprobs=2)
    (response,) = connect(server).Generate(request)
    prompt = response.prompt
    assert prompt.text == RENDERED and not response.token_ids
    assert [entry.token.id for entry in prompt.logprobs] == list(prompt.token_ids)
    assert b"".join(entry.token.piece for entry in prompt.logprobs) == RENDERED.encode()
    assert not prompt.logprobs[0].top
    for entry in prompt.logprobs[1:]:
        best, second = entry.top
        assert max(entry.token.logprob, second.logprob) <= best.logprob < 0


def test_a_stop_string_has_its_own_finish_reason(server, proto, connect):
    stop = http_reply(server)["message"]["content"][10:13]
    *_, last = connect(server).Generate(
        proto.GenerateRequest(messages=HELLO, stop=[stop], **OPTIONS)
    )
    assert last.finish_reason == proto.FINISH_REASON_STOP_STRING


def test_status_and_health(server, proto, connect):
    client = connect(server)
    before = client.Status(proto.StatusRequest())
    assert (before.state, before.model, before.plan.context) == (proto.STATE_READY, "qwen3moe", 512)
    assert client.health() == "SERVING"
    list(client.Generate(proto.GenerateRequest(token_ids=[1, 2, 3], **OPTIONS)))
    after = client.Status(proto.StatusRequest())
    assert after.prompt_tokens - before.prompt_tokens == 3
    assert after.generated_tokens - before.generated_tokens == 30


def test_watching_health_sees_a_stop():
    with Server(TINY, *CPU) as server, grpc.insecure_channel(server.grpc, NO_PROXY) as channel:
        changes = channel.unary_stream("/grpc.health.v1.Health/Watch")(b"", timeout=20)
        assert HEALTH[next(changes)] == "SERVING"
        assert server.stop() == 0
        assert HEALTH[next(changes)] == "NOT_SERVING"


@pytest.mark.parametrize(
    "fields, code, message",
    [
        ({}, "INVALID_ARGUMENT", "empty"),
        ({"text": "a", "token_ids": [1]}, "INVALID_ARGUMENT", "only one"),
        ({"text": "a", "messages": HELLO}, "INVALID_ARGUMENT", "not both"),
        ({"messages": [{"content": "a"}]}, "INVALID_ARGUMENT", "messages[0] has no role"),
        ({"messages": HELLO, "chat_template_kwargs": "{"}, "INVALID_ARGUMENT", "not valid JSON"),
        ({"messages": HELLO, "chat_template_kwargs": "[" * 999}, "INVALID_ARGUMENT", "deeper"),
        ({"token_ids": [512], "echo": True, "logprobs": 1}, "INVALID_ARGUMENT", "512"),
        ({"text": "a", "sampling": {"top_p": float("nan")}}, "INVALID_ARGUMENT", "top_p"),
        ({"token_ids": [1] * 513}, "OUT_OF_RANGE", "513"),
        ({"text": "a" * (17 << 20)}, "RESOURCE_EXHAUSTED", "larger than max"),
    ],
)
def test_refusals(server, proto, connect, fields, code, message):
    with pytest.raises(grpc.RpcError) as refusal:
        list(connect(server).Generate(proto.GenerateRequest(**fields)))
    assert refusal.value.code().name == code
    assert message in refusal.value.details()


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not on PATH")
def test_grpcurl_needs_only_reflection(server):
    def grpcurl(target, request):
        command = ["grpcurl", "-plaintext", "-d", json.dumps(request), server.grpc, target]
        output = subprocess.run(command, capture_output=True, check=True, timeout=30).stdout
        return json.loads(b"[" + output.replace(b"}\n{", b"},{") + b"]")

    responses = grpcurl("yoke.v1.Inference/Generate", {"messages": HELLO, **OPTIONS})
    text = "".join(response.get("text", "") for response in responses)
    assert text == http_reply(server)["message"]["content"]
    assert grpcurl("yoke.v1.Inference/Status", {})[0]["plan"]["context"] == 512
    for service in ("", "yoke.v1.Inference"):
        health = grpcurl("grpc.health.v1.Health/Check", {"service": service})
        assert health == [{"status": "SERVING"}]
