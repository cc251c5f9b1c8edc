"""Runs the real programs. The GPU tests use this too, so it needs only `requests`."""

import contextlib
import json
import os
import re
import resource
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import requests

ROOT = Path(__file__).resolve().parents[2]
YOKE = Path(os.environ.get("YOKE_BIN", ROOT / "build/bin")).resolve() / "yoke"
REFERENCE = ROOT / "tests/data/reference"
TINY = REFERENCE / "qwen3moe.gguf"
TINY_END_TOKENS = {500, 502}
FREE_PORTS = ["--http", "127.0.0.1:0", "--grpc", "127.0.0.1:0"]
CPU = ["--devices", "cpu"]
NO_PROXY = [("grpc.enable_http_proxy", 0)]
HEALTH = {b"\x08\x01": "SERVING", b"\x08\x02": "NOT_SERVING"}  # The protocol's own encoding.
HELLO = [{"role": "user", "content": "Hello"}]


def environment(**changes):
    """Offline unless a test says otherwise, so that a mistyped path is never looked up."""
    return {**os.environ, "HF_HUB_OFFLINE": "1", **changes}


def run_yoke(*arguments, stdin="", env=None):
    return subprocess.run(
        [YOKE, *map(str, arguments)],
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        timeout=120,
        env=env or environment(),
        check=False,
    )


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.02)
    return result


def free_instance():
    """A number whose gRPC port, and the next, no closed connection still holds."""
    for number in range(701, 999):
        with contextlib.suppress(OSError), contextlib.ExitStack() as listeners:
            for port in (50051 + number, 50052 + number):
                listeners.enter_context(socket.create_server(("127.0.0.1", port)))
            return number
    raise AssertionError("all ports are taken")


def processes():
    """The id, parent and session of each living process."""
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, parent, _, session = stat.read_text().rpartition(")")[2].split()[:4]
        except OSError:
            continue
        if state != "Z":
            yield int(stat.parent.name), int(parent), int(session)


def memory_mib(pid, field):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def count_descriptors(*pids):
    return sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in pids)


@contextlib.contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@contextlib.contextmanager
def sparing(server, mib):
    """Leaves the coordinator this much memory, and checks that it still serves afterwards."""
    pid, limit = server.process.pid, resource.RLIMIT_DATA
    short = {"prompt": [2], "max_tokens": 4}
    server.complete(**short)  # Threads still start after "ready", and their stacks count as data.
    most = int((memory_mib(pid, "VmData") + mib) * 2**20)
    resource.prlimit(pid, limit, (most, resource.RLIM_INFINITY))
    try:
        yield
        server.complete(**short)
    finally:
        assert server.process.poll() is None, server.log[-2000:]
        resource.prlimit(pid, limit, (resource.RLIM_INFINITY,) * 2)


def send(server, body):
    """Leaves the request open on the socket that it returns."""
    data = json.dumps(body).encode()
    connection = socket.create_connection(server.http_address, 20)
    connection.sendall(b"POST /v1/completions HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % len(data))
    connection.sendall(data)
    return connection


def error_lines(log):
    return [line for line in log.splitlines() if line.startswith("yoke: error: ")]


class Process:
    """`yoke` in a session of its own, which tells what it has left behind."""

    def __init__(self, *arguments, env=None, program=YOKE):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [program, *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=env or environment(),
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        try:
            self.stop()
        finally:
            for pid in self.members():
                os.kill(pid, signal.SIGKILL)
            self.process.stdout.close()
            self._log.close()

    @property
    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    def await_log(self, pattern, seconds=60):
        wait_until(lambda: self.process.poll() is not None or re.search(pattern, self.log), seconds)
        match = re.search(pattern, self.log)
        assert match, f"yoke ended with {self.process.returncode}:\n{self.log}"
        return match

    def members(self):
        return [pid for pid, _, session in processes() if session == self.process.pid]

    def workers(self):
        return sorted(pid for pid, parent, _ in processes() if parent == self.process.pid)

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(30)


def refusal(*arguments, statuses=(1, 2)):
    """The one error of a start that must end quickly, and leave no process behind."""
    with Process(*arguments) as yoke:
        assert yoke.process.wait(10) in statuses, yoke.log
        assert yoke.members() == []
        (line,) = error_lines(yoke.log)
        assert yoke.log.endswith(line + "\n")
        assert all(line.startswith("yoke: ") for line in yoke.log.splitlines())
        return line


class Server(Process):
    def __init__(self, model, *options, ready=True, **keywords):
        super().__init__("serve", model, *FREE_PORTS, *options, **keywords)
        try:
            stage = "ready in" if ready else "listening"
            pattern = rf"yoke: {stage} .*on (http://\S+) and gRPC (\S+)\n"
            self.url, self.grpc = self.await_log(pattern, seconds=900).groups()
        except BaseException:
            self.__exit__()
            raise
        host, _, port = self.url.removeprefix("http://").rpartition(":")
        self.http_address = host, int(port)
        host, _, port = self.grpc.rpartition(":")
        self.grpc_address = host, int(port)

    def request(self, method, path, **keywords):
        with requests.Session() as session:
            session.trust_env = False  # No proxy.
            return session.request(method, self.url + path, timeout=600, **keywords)

    def post(self, body, **keywords):
        """To the route that `body` suits."""
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        return self.request("POST", path, json=body, **keywords)

    def complete(self, **body):
        reply = self.post(body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def choice(self, **body):
        (choice,) = self.complete(**body)["choices"]
        return choice

    def stream(self, **body):
        """The chunks of a stream, which must be valid UTF-8 and end with [DONE]."""
        reply = self.post({**body, "stream": True})
        assert reply.status_code == 200, reply.text
        assert reply.headers["Content-Type"] == "text/event-stream"
        return parse_events(reply.content)

    def health(self):
        return self.request("GET", "/health").json()["status"]

    def status(self):
        result = run_yoke("status", "--json", "--grpc", self.grpc)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def await_requests(self, running, queued=0, seconds=20):
        def counts():
            status = self.status()
            return status["running_requests"], status["queued_requests"]

        wait_until(lambda: counts() == (running, queued), seconds)


def parse_events(content):
    *events, done, rest = content.decode("utf-8").split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(event.removeprefix("data: ")) for event in events if event[0] != ":"]
