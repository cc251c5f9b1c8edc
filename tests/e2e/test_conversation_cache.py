"""Earlier requests' keys and values, reused from the device and from RAM."""

import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import CPU, HELLO, REFERENCE, TINY, Server
from scoring import (
    F16_CACHE,
    REFERENCE_LIMITS,
    WITH_STATE,
    assert_replies_follow,
    assert_replies_score_alike,
    decode,
)

SMALL = ["--context", 512, "--parallel", 1]  # So the device has room for only one context.


def text(length, seed):
    return random.Random(seed).choices(range(250), k=length)


def turn(server, prompt, count=4, **fields):
    options = {"temperature": 0, "ignore_eos": True, "return_token_ids": True, "logprobs": 0}
    reply = server.complete(prompt=prompt, max_tokens=count, **options, **fields)
    (choice,) = reply["choices"]
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return cached, (choice["token_ids"], choice["logprobs"]["token_logprobs"])


def follow_up_from_ram(server):
    """Returns a second turn's prompt and reply."""
    cached, (reply, _) = turn(server, text(200, 1))
    assert cached == 0
    turn(server, [251, *text(500, 2)])
    prompt = text(200, 1) + reply + text(9, 3)
    cached, second = turn(server, prompt, 40)
    assert cached == 203
    return prompt, second


@pytest.mark.parametrize("name", [*REFERENCE_LIMITS, "gpt-oss"])
@pytest.mark.parametrize("split", ["tensor", "layer"])
def test_a_second_turn_equals_a_cold_run(name, split):
    options = [REFERENCE / f"{name}.gguf", *CPU, "--ranks", 2, "--split", split, *SMALL]
    with Server(*options) as server:
        prompt, warm = follow_up_from_ram(server)
    with Server(*options) as server:
        assert turn(server, prompt, 40) == (0, warm)


@pytest.mark.gpu
@pytest.mark.parametrize("devices", ["0", "0,0"])
def test_a_second_turn_on_the_gpu(devices):
    model = REFERENCE / "llama.gguf"
    with Server(model, "--devices", devices, "--split", "tensor", *SMALL) as server:
        prompt, warm = follow_up_from_ram(server)
        edited = prompt[:150] + text(5, 4)
        again = decode(server, edited, 8)
        assert server.status()["cached_tokens"] == str(203 + 150)
    with Server(model, *CPU, *SMALL) as judge:
        assert_replies_score_alike(judge, [prompt, edited], [warm, again], F16_CACHE)


@pytest.mark.parametrize("name", WITH_STATE)
@pytest.mark.parametrize("devices", ["cpu", pytest.param("0", marks=pytest.mark.gpu)])
def test_a_model_with_state_resumes_at_the_boundary_before_a_change(name, devices):
    end, opening = [502], [501, 7, 7]
    system, question = text(70, 1) + end, text(30, 2) + end
    prompts = [
        system + question + opening,
        system + question + opening,  # A regeneration.
        system + question + opening[:1] + text(9, 3) + end + opening,  # Without the reasoning.
        system + question[:20] + end + opening,  # An edit.
    ]
    options = {"temperature": 0, "max_tokens": 6, "return_token_ids": True, "logprobs": 0}
    with Server(REFERENCE / f"{name}.gguf", "--devices", devices, *SMALL) as server:
        replies = [server.complete(prompt=prompt, **options) for prompt in prompts]
        cached = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]
        assert cached == [0, 104, 102, 71]
        choices = [reply["choices"][0] for reply in replies]
        found = [(choice["token_ids"], choice["logprobs"]["token_logprobs"]) for choice in choices]
        agree = assert_replies_score_alike if devices == "cpu" else assert_replies_follow
        agree(server, prompts, found, F16_CACHE if devices == "cpu" else REFERENCE_LIMITS[name])


@pytest.mark.parametrize("name", ["qwen3moe", "gpt-oss", *WITH_STATE])
def test_samples_compute_their_prompt_once_and_equal_lone_runs(name):
    body = {"prompt": text(300, 1), "max_tokens": 8, "ignore_eos": True, "return_token_ids": True}
    options = [REFERENCE / f"{name}.gguf", *CPU, "--context", 512, "--parallel", 4]
    with Server(*options) as server:
        choices = server.complete(**body, n=16, seed=7)["choices"]
        assert int(server.status()["prompt_tokens"]) == 300 + 15
    with Server(*options) as server:
        for index in (1, 15, 0):
            assert server.choice(**body, seed=7 + index)["token_ids"] == choices[index]["token_ids"]


@pytest.mark.parametrize("name", ["qwen3moe", "qwen35moe"])
def test_only_requests_with_the_same_salt_share_the_cache(name, proto, connect):
    with Server(REFERENCE / f"{name}.gguf", *CPU, *SMALL) as server:
        client, cached = connect(server), []
        for salt in ("a", "b", "", "a", ""):
            request = proto.GenerateRequest(text="word " * 20, max_tokens=1, cache_salt=salt)
            usage = list(client.Generate(request))[-1].usage
            cached.append(usage.cached_tokens)
        assert cached == [0, 0, 0, *[usage.prompt_tokens - 1] * 2]


def test_without_room_in_ram_an_evicted_conversation_is_computed_again():
    with Server(TINY, *CPU, *SMALL, "--conversation-cache-mib", 0) as server:
        _, first = turn(server, text(200, 1))
        assert turn(server, text(200, 1)) == (199, first)
        turn(server, [251, *text(500, 2)])
        assert turn(server, text(200, 1)) == (0, first)


def test_a_changing_billing_header_shares_the_cache(server):
    def usage(number):
        system = f"x-anthropic-billing-header: cch={number};\nBe brief."
        body = {"system": system, "messages": HELLO, "max_tokens": 1}
        return server.request("POST", "/v1/messages", json=body).json()["usage"]

    first, second = usage(1), usage(2)
    assert second["input_tokens"] == 1 < first["input_tokens"]


def resident_kib(server):
    pids = [server.process.pid, *server.workers()]
    return sum(4 * int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in pids)


@pytest.mark.parametrize(
    ("name", "mib"), [("qwen3moe", 2), ("qwen35moe", 10), ("qwen4exp", 4), ("deepseek4", 3)]
)
def test_200_turns_with_side_requests_compute_only_new_text(name, mib):
    """RAM is taken as it is first needed, so each budget is one that 50 turns about fill."""
    options = ["--context", 1024, "--parallel", 1, "--conversation-cache-mib", mib]
    with Server(REFERENCE / f"{name}.gguf", *CPU, *options) as server:
        history, side_tokens, settled = [252], 0, 0
        for number in range(200):
            cached, (reply, _) = turn(server, history + text(2, number), 2)
            assert cached == len(history) - 1
            history += text(2, number) + reply
            side = [*text(236, 999), number, *text(63, -number)]
            side_tokens += len(side) - turn(server, side, 1)[0]
            settled = resident_kib(server) if number == 50 else settled
        assert int(server.status()["prompt_tokens"]) == side_tokens + 200 * 3
        assert resident_kib(server) < settled + 4096


def test_preempted_samples_resume_with_their_sliding_windows():
    body = {"prompt": text(50, 1), "max_tokens": 300, "ignore_eos": True, "return_token_ids": True}
    with Server(REFERENCE / "gpt-oss.gguf", *CPU, "--context", 512, "--parallel", 2) as server:
        undisturbed = server.complete(**body, n=2, seed=7)["choices"]
        with ThreadPoolExecutor() as pool:
            samples = pool.submit(server.complete, **body, n=2, seed=7)
            while not samples.done():  # Each of these takes a sample's slot.
                turn(server, text(40, 2))
        assert samples.result()["choices"] == undisturbed
