"""Workers that die or freeze. YOKE_FAULTS sets how many the test of random faults has."""

import contextlib
import itertools
import json
import os
import random
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import CPU, HELLO, REFERENCE, TINY, YOKE, Server, error_lines, wait_until

TWO = [*CPU, "--ranks", 2]
GREEDY = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
LONG = {"prompt": [1], "max_tokens": 8000, **GREEDY}
STREAMS = 8


class Stream:
    """Repeats one request until it is told to stop, and keeps the tokens of each reply."""

    def __init__(self, server, body):
        self.server, self.body = server, body
        self.replies, self.received = [], 0

    def read_reply(self):
        reply = self.server.post({**self.body, "stream": True}, stream=True)
        assert reply.status_code == 200, reply.text
        tokens = []
        for line in reply.iter_lines(None):
            if line.startswith(b"data: {"):
                event = json.loads(line[6:])
                assert "error" not in event, event
                tokens += event["choices"][0].get("token_ids", [])
                self.received += 1
        assert len(tokens) == self.body["max_tokens"]
        return tokens

    def repeat(self, done):
        while not done.is_set():
            self.replies.append(self.read_reply())


def strike(server, number, rank=0):
    """Returns once other workers have taken the place of the one that got the signal."""
    old = server.workers()
    os.kill(old[rank], number)
    wait_until(lambda: set(server.workers()) - set(old), 60)
    assert not set(server.workers()) & set(old)


def await_health(server):
    """Call it after `strike`."""
    wait_until(lambda: server.log.endswith("requests resume\n"), 300)
    wait_until(lambda: server.health() == "ok")


def run_under_faults(server, streams, faults, rng):
    """A fault is a signal for one of two workers, or a function that causes it."""
    done = threading.Event()
    with ThreadPoolExecutor(len(streams)) as pool:
        running = [pool.submit(stream.repeat, done) for stream in streams]

        def received():
            for future in running:
                assert not future.done(), future.exception()
            return sum(stream.received for stream in streams)

        try:
            for fault in faults:
                before = received()
                wait_until(lambda before=before: received() > before + 10 * len(streams), 120)
                time.sleep(rng.uniform(0, 0.1))
                fault() if callable(fault) else strike(server, fault, rng.randrange(2))
                await_health(server)
        finally:
            done.set()
        for future in running:
            future.result()


def make_streams(server, **settings):
    return [
        Stream(server, {"prompt": [3 + i] * (5 + 20 * i), "max_tokens": 300, **GREEDY, **settings})
        for i in range(STREAMS)
    ]


@pytest.mark.parametrize(
    ("model", "split"),
    [
        ("qwen3moe", "tensor"),
        ("qwen3moe", "layer"),
        ("qwen3moe", "expert"),
        ("qwen4exp", "tensor"),  # It has recurrent state,
        ("deepseek4", "layer"),  # this one has compressed KV,
        ("deepseek41", "layer"),  # this one shares it among layers,
        ("gpt-oss", "expert"),  # and this one has sliding windows.
    ],
)
def test_random_faults_change_no_token(model, split):
    faults = int(os.environ.get("YOKE_FAULTS", 4))
    rng = random.Random(split)
    signals = list(itertools.islice(itertools.cycle([signal.SIGKILL, signal.SIGSTOP]), faults))
    rng.shuffle(signals)
    with Server(
        REFERENCE / f"{model}.gguf", *TWO, "--split", split, "--worker-timeout", 1.5
    ) as server:
        streams = make_streams(server)
        undisturbed = [stream.read_reply() for stream in streams]
        run_under_faults(server, streams, signals, rng)
        for stream, expected in zip(streams, undisturbed, strict=True):
            assert stream.replies and all(reply == expected for reply in stream.replies)
        assert int(server.status()["restarts"]) >= faults
        print(f"{faults} faults, {sum(len(stream.replies) for stream in streams)} equal replies")


@pytest.mark.parametrize("split", ["tensor", "layer"])
def test_a_stream_that_a_head_drafts_for_outlives_its_workers(split):
    model = REFERENCE / "qwen35moe.gguf"
    with Server(model, *TWO, "--split", split, "--speculate", "on") as server:
        stream = make_streams(server)[0]
        expected = stream.read_reply()
        run_under_faults(server, [stream], [signal.SIGKILL] * 2, random.Random(0))
        assert stream.replies and all(reply == expected for reply in stream.replies)
        status = server.status()
    assert int(status["restarts"]) == 2 and int(status["drafts"]["drafted_tokens"]) > 0


@pytest.mark.gpu
def test_five_kills_on_nccl_ranks():
    """GPU results depend on the batch, so each token must be the best within that rounding.

    The margin is twice the reference files' limit for one log-probability with a float16 cache.
    """
    with Server(TINY, "--devices", "0,0", "--split", "tensor") as server:
        streams = make_streams(server)
        run_under_faults(server, streams, [signal.SIGKILL] * 5, random.Random(0))
        assert int(server.status()["restarts"]) == 5
        for stream in streams:
            assert stream.replies
            for reply in stream.replies:
                prompt = stream.body["prompt"] + reply
                scores = server.choice(prompt=prompt, max_tokens=0, echo=True, logprobs=1)
                own, tops = (scores["logprobs"][key] for key in ("token_logprobs", "top_logprobs"))
                for at in range(len(prompt) - len(reply), len(prompt)):
                    assert own[at] >= max(tops[at].values()) - 0.1, at


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": [1, 2], "seed": 5, "frequency_penalty": 0.5, "logprobs": 2, "ignore_eos": True},
        {"prompt": [7, 8, 9] * 1000, "echo": True, "logprobs": 1, **GREEDY},
        {
            "messages": HELLO,
            "seed": 1,
            "response_format": {
                "type": "json_schema",
                "json_schema": {
                    "schema": {"type": "array", "items": {"enum": [1, 2]}, "minItems": 900}
                },
            },
        },
    ],
    ids=["penalties", "scores", "schema"],
)
def test_a_resumed_request_gets_the_same_reply(body):
    """The worker runs only in short spells, until it is in the midst of the scores or the reply."""
    body = {**body, "max_tokens": 900}
    counter, least = ("prompt_tokens", 600) if "echo" in body else ("generated_tokens", 20)
    with Server(TINY, *CPU, "--ranks", 1) as server, ThreadPoolExecutor(1) as pool:
        (worker,) = server.workers()

        def run_a_spell():
            os.kill(worker, signal.SIGCONT)
            time.sleep(0.005)
            os.kill(worker, signal.SIGSTOP)
            return int(server.request("GET", "/status").json()[counter]) >= least

        answer = pool.submit(server.complete, **body)
        wait_until(run_a_spell, 120)
        assert not answer.done(), "the kill comes too late to test anything"
        strike(server, signal.SIGKILL)
        assert answer.result()["choices"] == server.complete(**body)["choices"]


@contextlib.contextmanager
def replaceable_worker(tmp_path, *options):
    """Gives a server, and a function that sets a shell command for later workers to run first."""
    program, worker = shutil.copy(YOKE, tmp_path), tmp_path / "yoke-worker"

    def set_prologue(command):
        worker.write_text(f'#!/bin/sh\n{command}\nexec "{YOKE}-worker" "$@"\n')
        worker.chmod(0o755)

    set_prologue("")
    with Server(TINY, *TWO, *options, program=program) as server:
        yield server, set_prologue


def test_health_says_recovering_and_new_requests_wait(tmp_path, connect):
    with replaceable_worker(tmp_path) as (server, set_prologue), ThreadPoolExecutor(1) as pool:
        set_prologue(f'until [ -e "{tmp_path}/go" ]; do sleep 0.05; done')
        strike(server, signal.SIGKILL, rank=1)
        wait_until(lambda: server.health() == "recovering")
        health = server.request("GET", "/health")
        assert health.status_code == 503 and "rank 1" in health.json()["reason"]
        assert connect(server).health() == "NOT_SERVING"
        answer = pool.submit(server.complete, prompt=[1], **GREEDY)
        wait_until(lambda: server.status()["queued_requests"] == 1)
        assert server.status()["state"] == "STATE_RECOVERING"
        (tmp_path / "go").touch()
        assert answer.result()["usage"]["completion_tokens"] == 16
        assert (server.health(), connect(server).health()) == ("ok", "SERVING")


def test_a_crash_loop_fails_open_requests_and_the_server(tmp_path):
    with replaceable_worker(tmp_path) as (server, set_prologue):
        stream = server.post({**LONG, "stream": True}, stream=True)
        set_prologue("exit 7")
        os.kill(server.workers()[0], signal.SIGKILL)
        assert b"keep failing" in stream.content
        assert server.process.wait(20) == 1 and server.members() == []
        (line,) = error_lines(server.log)
        assert "after 5 restarts" in line and "status 7" in line


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Of OpenAI's completions route.
def test_a_request_that_crashes_the_workers_twice_is_failed():
    """A signal during its long prompt stands in for the crash. The client must not retry it."""
    openai = pytest.importorskip("openai")
    with Server(TINY, *CPU, "--ranks", 1) as server, ThreadPoolExecutor(1) as pool:
        client = openai.OpenAI(base_url=server.url + "/v1", api_key="unused")
        answer = pool.submit(client.completions.create, model="", prompt=[1] * 8000, max_tokens=1)
        for _ in range(2):
            wait_until(lambda: server.status()["running_requests"] == 1)
            strike(server, signal.SIGILL)
        with pytest.raises(openai.InternalServerError, match="ran alone"):
            answer.result()
        assert server.complete(prompt=[1], **GREEDY)["usage"]["completion_tokens"] == 16


def test_a_step_that_never_ends_is_a_fault():
    with Server(TINY, *TWO, "--step-timeout", 2, "--worker-timeout", 600) as server:
        expected = server.choice(prompt=[1], **GREEDY)
        os.kill(server.workers()[1], signal.SIGSTOP)
        assert server.choice(prompt=[1], **GREEDY) == expected
        assert "no progress for 2 s" in server.log


@pytest.mark.parametrize("ends_at_a_stop_string", [False, True])
def test_crashes_between_finished_requests_are_no_loop(ends_at_a_stop_string):
    with Server(TINY, *CPU, "--ranks", 1, "--max-restarts", 1) as server:
        body = {"prompt": [1], **GREEDY}
        if ends_at_a_stop_string:
            letters = [letter for letter in server.choice(**body)["text"] if letter.isalnum()]
            body = {**LONG, "stop": letters[0]}
        for _ in range(3):
            assert server.complete(**body)["usage"]["completion_tokens"] <= 16
            server.await_requests(running=0)
            strike(server, signal.SIGILL)
            await_health(server)
