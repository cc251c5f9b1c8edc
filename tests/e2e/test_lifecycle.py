"""Loading, stopping, dying processes and clients that leave."""

import contextlib
import http.server
import os
import shutil
import signal
import socket
import threading

import pytest
from harness import (
    CPU,
    FREE_PORTS,
    HELLO,
    TINY,
    YOKE,
    Process,
    Server,
    environment,
    error_lines,
    frozen,
    parse_events,
    send,
    wait_until,
)

LONG = {"prompt": [1], "max_tokens": 8000, "ignore_eos": True}
RANKS = [
    pytest.param([*CPU, "--ranks", 2], id="cpu2"),
    pytest.param(["--devices", "0,0"], id="nccl2", marks=pytest.mark.gpu),
]


def start_stream(server):
    """Returns once tokens flow, with a function that reads the stream's last event."""
    pieces = server.post({**LONG, "stream": True}, stream=True).iter_content(None)
    first = next(pieces)
    return lambda: parse_events(first + b"".join(pieces))[-1]


@pytest.fixture
def loading(tmp_path):
    """A server that never gets ready, because its worker is a stand-in that only waits."""
    shutil.copy(YOKE, tmp_path)
    worker = tmp_path / "yoke-worker"
    worker.write_text("#!/bin/sh\nexec sleep 600\n")
    worker.chmod(0o755)
    with Server(TINY, *CPU, ready=False, program=tmp_path / "yoke") as server:
        wait_until(server.workers)
        yield server


@pytest.fixture(scope="module")
def one_slot():
    with Server(TINY, *CPU, "--ranks", 1, "--parallel", 1) as server:
        yield server


def test_while_loading(loading, connect):
    health = loading.request("GET", "/health")
    assert (health.status_code, health.json()["status"]) == (503, "loading")
    refused = loading.post({"messages": HELLO})
    assert refused.status_code == 503 and "loading" in refused.json()["error"]["message"]
    assert connect(loading).health() == "NOT_SERVING"
    assert loading.status()["state"] == "STATE_LOADING"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["INT", "TERM"])
def test_a_stop_while_loading(loading, number):
    assert loading.stop(number) == 0
    assert loading.members() == []


def test_workers_that_are_starting_die_with_the_coordinator():
    with Process("serve", TINY, *CPU, "--ranks", 2, *FREE_PORTS) as yoke:
        while not yoke.workers():  # With no pause, which would let them get ready.
            assert yoke.process.poll() is None, yoke.log
        yoke.stop(signal.SIGKILL)
        wait_until(lambda: not yoke.members(), seconds=5)


def test_a_stop_while_the_hub_is_silent(tmp_path):
    asked, finished = threading.Event(), threading.Event()

    class SilentHub(http.server.BaseHTTPRequestHandler):
        def handle(self):
            asked.set()
            finished.wait(30)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), SilentHub) as hub:
        threading.Thread(target=hub.handle_request, daemon=True).start()
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        env = environment(
            HF_HUB_OFFLINE="0", HF_ENDPOINT=endpoint, HF_HOME=str(tmp_path), no_proxy="127.0.0.1"
        )
        with Server("owner/repo", *CPU, ready=False, env=env) as server:
            assert asked.wait(20)
            assert server.request("GET", "/health").status_code == 503
            assert server.stop() == 0
        finished.set()


@pytest.mark.parametrize("everyone", [False, True], ids=["coordinator", "all processes"])
def test_a_stop_ends_open_requests_and_exits_zero(everyone):
    with Server(TINY, *CPU, "--ranks", 2, "--drain-timeout", 0) as server:
        idle = socket.create_connection(server.http_address)
        last_event, workers = start_stream(server), server.workers()
        server.process.terminate()
        for worker in workers * everyone:
            with contextlib.suppress(ProcessLookupError):
                os.kill(worker, signal.SIGTERM)
        assert last_event()["error"]["type"] == "server_error"
        assert server.process.wait(10) == 0
        assert server.members() == [] and error_lines(server.log) == []
        idle.close()


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("ranks", RANKS)
def test_without_restarts_a_dead_worker_is_fatal(ranks, rank):
    with Server(TINY, *ranks, "--max-restarts", 0) as server:
        last_event = start_stream(server)
        os.kill(server.workers()[rank], signal.SIGKILL)
        assert "rank" in last_event()["error"]["message"]
        assert server.process.wait(15) == 1
        (line,) = error_lines(server.log)
        assert f"rank {rank}" in line
        assert server.members() == []


@pytest.mark.parametrize("busy", [False, True], ids=["idle", "busy"])
@pytest.mark.parametrize("ranks", RANKS)
def test_workers_die_with_the_coordinator(ranks, busy):
    with Server(TINY, *ranks) as server:
        stream = start_stream(server) if busy else None  # noqa: F841 - it keeps the request open
        assert len(server.members()) == 3
        server.stop(signal.SIGKILL)
        wait_until(lambda: not server.members(), seconds=5)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_a_client_that_leaves_cancels_its_request(one_slot, stream):
    before = int(one_slot.status()["generated_tokens"])
    (worker,) = one_slot.workers()
    with frozen(worker):
        in_its_prompt = send(one_slot, {**LONG, "prompt": [1] * 100, "stream": stream})
        one_slot.await_requests(running=1)
        queued = send(one_slot, {**LONG, "stream": stream})
        one_slot.await_requests(running=1, queued=1)
        queued.close()
        one_slot.await_requests(running=1)
        in_its_prompt.close()
        one_slot.await_requests(running=0)
    with send(one_slot, {**LONG, "stream": stream}):
        wait_until(lambda: int(one_slot.status()["generated_tokens"]) > before)
    one_slot.await_requests(running=0)
    assert int(one_slot.status()["generated_tokens"]) - before < LONG["max_tokens"]
    assert one_slot.complete(prompt=[1], ignore_eos=True)["usage"]["completion_tokens"] == 16


def test_cancelling_a_grpc_call(one_slot, proto, connect):
    before = int(one_slot.status()["generated_tokens"])
    client = connect(one_slot)
    request = proto.GenerateRequest(token_ids=[1], max_tokens=8000, ignore_eos=True)
    decoding = client.Generate(request)
    next(decoding)
    with frozen(one_slot.workers()[0]):
        queued = client.Generate(request)
        one_slot.await_requests(running=1, queued=1)
        queued.cancel()
        one_slot.await_requests(running=1)
        decoding.cancel()
    one_slot.await_requests(running=0)
    assert int(one_slot.status()["generated_tokens"]) - before < 8000


def test_a_stop_string_stops_the_work(one_slot):
    before = int(one_slot.status()["generated_tokens"])
    assert one_slot.choice(**LONG, seed=1, stop="e")["finish_reason"] == "stop"
    one_slot.await_requests(running=0)
    assert int(one_slot.status()["generated_tokens"]) - before < 1000


def test_a_long_wait_sends_comments_and_stays_healthy(one_slot):
    with frozen(one_slot.workers()[0]):
        reply = one_slot.post({"prompt": "a secret prompt", "stream": True}, stream=True)
        pieces = reply.iter_content(None)
        body = {"messages": HELLO, "max_tokens": 4, "stream": True}
        other = one_slot.request("POST", "/v1/messages", json=body, stream=True)
        assert next(pieces).startswith(b": ")
        assert b"event: ping" in other.iter_lines(None)
        assert one_slot.request("GET", "/health").status_code == 200
    assert parse_events(b"".join(pieces))[-1]["choices"][0]["finish_reason"]
    assert "secret" not in one_slot.log
