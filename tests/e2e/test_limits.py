"""Too many clients, slow ones, and too little memory. test_bad_requests.py has sizes and depths."""

import contextlib
import http.client
import itertools
import json
import queue
import resource
import signal
import socket
import time

import pytest
from harness import (
    CPU,
    FREE_PORTS,
    HEALTH,
    HELLO,
    NO_PROXY,
    TINY,
    YOKE,
    Process,
    Server,
    count_descriptors,
    environment,
    error_lines,
    frozen,
    memory_mib,
    send,
    wait_until,
)

grpc = pytest.importorskip("grpc")

ONE_SLOT = [*CPU, "--ranks", 1, "--parallel", 1]
# Its events have kilobytes each, so that they soon fill the kernel's buffers.
WORDY = {"prompt": [1], "temperature": 0, "ignore_eos": True, "logprobs": 20}
SHORT = {"prompt": [2], "max_tokens": 4, "ignore_eos": True}
HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])


def read_response(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response


def assert_exhausted(call):
    with pytest.raises(grpc.RpcError) as error:
        next(call)
    assert error.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_a_full_queue(connect, proto):
    with Server(TINY, *ONE_SLOT, "--max-queue", 2) as server:
        with frozen(server.workers()[0]):
            waiting = [send(server, SHORT) for _ in range(3)]
            server.await_requests(running=1, queued=2)
            refused = server.post({**SHORT, "stream": True})
            assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
            assert "--max-queue" in refused.json()["error"]["message"]
            refused = server.request("POST", "/v1/messages", json={"messages": HELLO})
            assert refused.json()["error"]["type"] == "rate_limit_error"
            assert_exhausted(connect(server).Generate(proto.GenerateRequest(token_ids=[1])))
        assert [read_response(connection).status for connection in waiting] == [200] * 3
        assert server.post({**SHORT, "n": 3}).status_code == 200


def test_too_many_connections_and_calls(connect, proto):
    with Server(TINY, *ONE_SLOT, "--max-connections", 3) as server:
        with contextlib.ExitStack() as stack:
            for _ in range(3):
                stack.enter_context(socket.create_connection(server.http_address))
            refused = server.post({"prompt": "a" * 1_000_000})
            assert refused.status_code == 429 and "--max-connections" in refused.text
        wait_until(lambda: server.post(SHORT).status_code == 200)

        client, request = connect(server), proto.GenerateRequest(token_ids=[1], max_tokens=2)
        with frozen(server.workers()[0]):
            calls = [client.Generate(request) for _ in range(3)]
            wait_until(lambda: server.request("GET", "/status").json()["queued_requests"] == 2)
            assert_exhausted(client.Generate(request))
            assert client.health() == "SERVING"
        assert all(list(call) for call in calls)


def test_streams_that_need_no_key_cannot_take_all_threads(connect, proto):
    """There are more watches, and more streams of reflection, than the server has threads."""
    reflection = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
    silence = queue.Queue()
    with (
        Server(TINY, *ONE_SLOT, "--max-connections", 3) as server,
        grpc.insecure_channel(server.grpc, NO_PROXY) as channel,
    ):
        watch = channel.unary_stream("/grpc.health.v1.Health/Watch")
        watches = [watch(b"") for _ in range(3)]
        assert [HEALTH[next(call)] for call in watches] == ["SERVING"] * 3
        try:
            for _ in range(80):
                reflect = channel.stream_stream(reflection)(iter(silence.get, None), timeout=20)
                for refused in (watch(b"", timeout=20), reflect):
                    assert refused.code() == grpc.StatusCode.CANCELLED
                silence.put(None)
        finally:
            silence.put(None)
        assert list(connect(server).Generate(proto.GenerateRequest(token_ids=[1], max_tokens=2)))
        for call in watches:
            call.cancel()
        wait_until(lambda: watch(b"", timeout=0.3).code() == grpc.StatusCode.DEADLINE_EXCEEDED)


def open_grpc_connection(server):
    """Returns it, and whether the server has greeted it rather than closed it."""
    connection = socket.create_connection(server.grpc_address, 20)
    with contextlib.suppress(ConnectionError):
        connection.sendall(HTTP2_PREFACE)
        return connection, bool(connection.recv(1))
    return connection, False


def test_too_many_grpc_connections(connect):
    with Server(TINY, *ONE_SLOT, "--max-connections", 3) as server:
        for _ in range(2):
            opened = [open_grpc_connection(server) for _ in range(3 + 64 + 2)]
            assert [is_greeted for _, is_greeted in opened] == [True] * 67 + [False] * 2
            before = count_descriptors(server.process.pid)
            for connection, _ in opened:
                connection.close()
            wait_until(lambda before=before: count_descriptors(server.process.pid) <= before - 67)
        assert connect(server).health() == "SERVING"


def test_both_apis_outlive_a_lack_of_descriptors(connect):
    with Server(TINY, *ONE_SLOT) as server:
        pid, limit = server.process.pid, count_descriptors(server.process.pid) + 5
        soft, hard = resource.prlimit(pid, resource.RLIMIT_NOFILE)
        assert soft == hard
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (limit, hard))
        with contextlib.ExitStack() as stack:
            for address in [server.grpc_address, server.http_address] * 20:
                stack.enter_context(socket.create_connection(address, 20))
            wait_until(lambda: count_descriptors(server.process.pid) >= limit)
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (soft, hard))
        assert connect(server).health() == "SERVING" and server.post(SHORT).status_code == 200


@pytest.mark.parametrize("method", ["Generate", "Tokenize", "Status"])
def test_the_key_and_the_limits_come_before_a_grpc_request(tmp_path, method):
    (tmp_path / "key").write_text("sesame")
    options = ["--api-key-file", tmp_path / "key", "--max-connections", 2, "--client-timeout", 3]
    silence = queue.Queue()
    with (
        Server(TINY, *ONE_SLOT, *options) as server,
        grpc.insecure_channel(server.grpc, NO_PROXY) as channel,
    ):
        start = channel.stream_stream(f"/yoke.v1.Inference/{method}")
        try:
            calls = [
                start(iter(silence.get, None), timeout=30, metadata=[("x-api-key", "sesame")])
                for _ in range(3)
            ]
            codes = sorted(call.code().name for call in calls)
            assert codes == ["CANCELLED", "CANCELLED", "RESOURCE_EXHAUSTED"]
            assert start(iter(silence.get, None), timeout=30).code().name == "UNAUTHENTICATED"
        finally:
            for _ in range(4):
                silence.put(None)


def test_slow_senders():
    starts = {
        b"": "header took more than 1 s",
        b"GET /health HTTP/1.1\r\nA: ": "header took more than 1 s",
        b"POST /v1/completions HTTP/1.1\r\nContent-Length: 9\r\n\r\n{": "body took more than 2 s",
    }
    with Server(TINY, *ONE_SLOT, "--header-timeout", 1, "--client-timeout", 2) as server:
        connections = {start: socket.create_connection(server.http_address, 20) for start in starts}
        for start, connection in connections.items():
            connection.sendall(start)
        for start, connection in connections.items():
            response = read_response(connection)
            assert response.status == 408 and starts[start] in response.read().decode()
        with socket.create_connection(server.grpc_address, 20) as silent:
            started = time.monotonic()
            while silent.recv(4096):
                pass
            assert time.monotonic() - started < 15


@contextlib.contextmanager
def unread_stream(server, api, proto, max_tokens):
    """Gives a function that reads the tokens at last."""
    if api == "http":
        body = {**WORDY, "max_tokens": max_tokens, "stream": True, "return_token_ids": True}
        with send(server, body) as connection:
            yield lambda: [
                token
                for line in read_response(connection).read().splitlines()
                if line.startswith(b"data: {")
                for token in json.loads(line[6:])["choices"][0]["token_ids"]
            ]
        return
    small_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    with grpc.insecure_channel(server.grpc, NO_PROXY + small_window) as channel:
        request = proto.GenerateRequest(
            token_ids=[1],
            max_tokens=max_tokens,
            ignore_eos=True,
            logprobs=20,
            sampling={"temperature": 0},
        )
        call = proto.InferenceStub(channel).Generate(request)
        yield lambda: [token for response in call for token in response.token_ids]


def await_pause(server):
    """Returns the tokens so far."""
    wait_until(lambda: int(server.status()["generated_tokens"]) > 0)
    server.await_requests(running=0, queued=1, seconds=200)
    return int(server.status()["generated_tokens"])


@pytest.mark.parametrize("api", ["http", "grpc"])
def test_a_client_that_stops_reading_is_paused_and_loses_nothing(proto, api):
    tokens = {"http": 8000, "grpc": 2000}[api]
    with Server(TINY, *ONE_SLOT, "--client-timeout", 600, "--max-queue", 0) as server:
        with unread_stream(server, api, proto, tokens) as read:
            paused_at = await_pause(server)
            assert server.complete(**SHORT)["usage"]["completion_tokens"] == 4
            assert int(server.status()["generated_tokens"]) == paused_at + 4 < tokens
            received = read()
        assert len(received) == tokens
        around = {**WORDY, "prompt": [1, *received[: paused_at - 20]], "max_tokens": 40}
        expected = server.choice(**around, return_token_ids=True)["token_ids"]
        assert received[paused_at - 20 : paused_at + 20] == expected


@pytest.mark.parametrize("api", ["http", "grpc"])
def test_a_client_that_never_reads_is_dropped(proto, api):
    with (
        Server(TINY, *ONE_SLOT, "--client-timeout", 1) as server,
        unread_stream(server, api, proto, 8000),
    ):
        wait_until(lambda: int(server.status()["generated_tokens"]) > 0)
        server.await_requests(running=0, seconds=200)
        assert (
            'yoke_requests_total{outcome="cancelled"} 1' in server.request("GET", "/metrics").text
        )


def test_a_failed_allocation_fails_only_its_request():
    with (
        Server(TINY, *ONE_SLOT) as server,
        contextlib.closing(http.client.HTTPConnection(*server.http_address)) as connection,
    ):
        connection.request("GET", "/health")
        connection.getresponse().read()
        pid, unlimited = server.process.pid, resource.RLIM_INFINITY
        limit = int((memory_mib(pid, "VmData") + 8) * 2**20)
        resource.prlimit(pid, resource.RLIMIT_DATA, (limit, unlimited))
        connection.request("POST", "/v1/completions", json.dumps({"prompt": "a " * 3_000_000}))
        response = connection.getresponse()
        assert response.status == 503 and b"no memory" in response.read()
        resource.prlimit(pid, resource.RLIMIT_DATA, (unlimited, unlimited))
        assert server.post(SHORT).status_code == 200


def test_a_thread_that_cannot_start_never_hangs_the_stop():
    """Each in turn but the very first, which gRPC cannot do without and fails to check.

    gRPC aborts if it lacks a thread to listen with.
    """
    preload, survived = str(YOKE.parents[1] / "tests/librefused_thread.so"), 0
    for number in itertools.count(2):
        env = environment(LD_PRELOAD=preload, REFUSED_THREAD=str(number))
        with Process("serve", TINY, *FREE_PORTS, *ONE_SLOT, env=env) as yoke:
            wait_until(
                lambda yoke=yoke: yoke.process.poll() is not None or "ready in" in yoke.log, 60
            )
            status = yoke.stop()
            if "a thread is refused" not in yoke.log:
                break
            assert status in (0, 1, -signal.SIGABRT) and len(error_lines(yoke.log)) == (status == 1)
            survived += status == 0
    assert survived > 0
