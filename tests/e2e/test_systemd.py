"""What a service manager hears, and how a stop drains. tests/systemd has the real one."""

import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import CPU, TINY, Server, environment, frozen, parse_events, wait_until

REQUEST = {"prompt": [1], "max_tokens": 200, "ignore_eos": True}


class Manager:
    """Stands in for systemd's end of sd_notify."""

    def __init__(self, path):
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind(str(path))
        self.heard = []
        self.env = environment(NOTIFY_SOCKET=str(path))

    def listen(self):
        while message := self.socket.recv(4096):
            self.heard += message.decode().split("\n")

    def count(self, start):
        return sum(line.startswith(start) for line in self.heard)


@pytest.fixture
def manager(tmp_path_factory):
    manager = Manager(tmp_path_factory.mktemp("run") / "notify")
    with manager.socket, ThreadPoolExecutor(1) as pool:
        pool.submit(manager.listen)
        yield manager
        manager.socket.shutdown(socket.SHUT_RDWR)


def test_a_whole_life(manager, tmp_path):
    model = tmp_path / "a\nMAINPID=1.gguf"
    model.symlink_to(TINY)
    with Server(model, *CPU, "--ranks", 2, ready=False, env=manager.env) as server:
        wait_until(lambda: manager.count("WATCHDOG=1") >= 2, 120)
        loading = manager.heard[: manager.heard.index("READY=1")]
        assert any(line.startswith("STATUS=loading weights") for line in loading)
        assert any(line.startswith("EXTEND_TIMEOUT_USEC=") for line in loading)
        assert loading[-1].startswith(f"STATUS=serving a MAINPID=1 on {server.url}")
        assert server.stop() == 0
    wait_until(lambda: manager.count("STOPPING=1") == 1)
    assert manager.count("MAINPID") == 0


def test_a_wait_for_hosts_never_times_out(manager, tmp_path):
    (tmp_path / "key").write_text("0123456789abcdef")
    hosts = ["--hosts", 2, "--cluster", "127.0.0.1:0", "--cluster-key-file", tmp_path / "key"]
    with Server(TINY, *CPU, *hosts, ready=False, env=manager.env):
        wait_until(lambda: manager.count("STATUS=waiting for 1 more host"))
        extensions = manager.count("EXTEND_TIMEOUT_USEC")
        wait_until(lambda: manager.count("EXTEND_TIMEOUT_USEC") > extensions + 1)


def test_the_watchdog_is_fed_only_while_every_worker_lives(manager):
    with Server(TINY, *CPU, "--ranks", 2, "--worker-timeout", 600, env=manager.env) as server:
        wait_until(lambda: manager.count("WATCHDOG=1"))
        with frozen(server.workers()[1]):
            fed = manager.count("WATCHDOG=1")
            time.sleep(5)
            # One may have been on its way, and another have lacked only the other's heartbeat.
            assert manager.count("WATCHDOG=1") <= fed + 2
        os.kill(server.workers()[0], signal.SIGKILL)
        wait_until(lambda: manager.count("WATCHDOG=1") > fed + 3, 60)


def test_sigterm_lets_open_requests_end(connect, proto):
    with (
        Server(TINY, *CPU, "--parallel", 1, "--drain-timeout", 600) as server,
        ThreadPoolExecutor(1) as pool,
    ):
        client = connect(server)
        with frozen(server.workers()[0]):
            whole = pool.submit(server.complete, **REQUEST)
            stream = server.post({**REQUEST, "stream": True}, stream=True)
            call = client.Generate(
                proto.GenerateRequest(token_ids=[1], max_tokens=200, ignore_eos=True)
            )
            server.await_requests(running=1, queued=2)
            server.process.terminate()
            wait_until(lambda: server.health() == "stopping")
            assert server.post(REQUEST).status_code == 503 and client.health() == "NOT_SERVING"
        assert whole.result()["usage"]["completion_tokens"] == 200
        assert parse_events(stream.content)[-1]["choices"][0]["finish_reason"] == "length"
        assert list(call)[-1].usage.completion_tokens == 200
        assert server.process.wait(20) == 0 and server.members() == []


def test_a_sigterm_that_arrives_twice_still_drains():
    with Server(TINY, *CPU, "--drain-timeout", 600) as server:
        with frozen(server.workers()[0]):
            stream = server.post({**REQUEST, "stream": True}, stream=True)
            for seconds in (0.02, 0.2):
                server.process.terminate()
                time.sleep(seconds)
        assert parse_events(stream.content)[-1]["choices"][0]["finish_reason"] == "length"
        assert server.process.wait(20) == 0


@pytest.mark.parametrize(
    "seconds, signals",
    [(1, [signal.SIGTERM]), (600, [signal.SIGINT]), (600, [signal.SIGTERM] * 2)],
    ids=["the deadline", "SIGINT", "a second signal"],
)
def test_what_ends_a_drain(seconds, signals):
    with Server(TINY, *CPU, "--drain-timeout", seconds, "--worker-timeout", 600) as server:
        os.kill(server.workers()[0], signal.SIGSTOP)
        stream = server.post({**REQUEST, "stream": True}, stream=True)
        for number in signals:
            server.process.send_signal(number)
            if number == signal.SIGTERM:
                server.await_log("stopping within")
                time.sleep(0.6)  # Or the next would be taken for an echo.
        assert "stopping" in parse_events(stream.content)[-1]["error"]["message"]
        assert server.process.wait(20) == 0 and server.members() == []


def test_sigkill_after_a_restart_leaves_nothing(tmp_path_factory):
    folder, shared = tmp_path_factory.mktemp("tmp"), set(os.listdir("/dev/shm"))
    with Server(TINY, *CPU, "--ranks", 2, env=environment(TMPDIR=str(folder))) as server:
        os.kill(server.workers()[0], signal.SIGKILL)
        server.await_log("requests resume")
        os.kill(server.workers()[1], signal.SIGSTOP)
        server.stop(signal.SIGKILL)
        wait_until(lambda: not server.members(), seconds=5)
    assert os.listdir(folder) == [] and set(os.listdir("/dev/shm")) <= shared
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(server.http_address)
