"""Who may join a cluster, and what the others are told."""

import contextlib
import re
import select
import socket
import ssl
import subprocess
import threading

import pytest
from harness import CPU, FREE_PORTS, TINY, YOKE, Process, refusal, run_yoke, wait_until
from hosts import Cluster, error_of

SMALL = ["--context", 256]


@pytest.fixture(scope="module")
def waiting():
    """A server that is waiting for two hosts. None of these tests gives it both."""
    with Cluster(TINY, 3, *SMALL, joins=False) as cluster:
        yield cluster


@pytest.fixture
def key(tmp_path):
    path = tmp_path / "key"
    path.write_text("a key of another cluster\n")
    return path


def count_joins(cluster):
    return cluster.server.log.count("has joined")


def connect(cluster):
    return socket.create_connection((cluster.network.address(0), cluster.port), 20)


def test_health_says_how_many_hosts_are_missing(waiting):
    def activity():
        return waiting.server.request("GET", "/health").json()["activity"]

    wait_until(lambda: activity() == "waiting for 2 more hosts")


def test_a_wrong_key_is_refused(waiting, key):
    before = count_joins(waiting)
    assert "another cluster key" in error_of(waiting.join(1, key=key))
    assert count_joins(waiting) == before


@pytest.mark.parametrize("has_certificate", [False, True])
def test_a_client_that_checks_nothing_gets_no_answer(waiting, has_certificate, tmp_path):
    """A joining host with a wrong key gives up first, so this shows the coordinator's own check."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    if has_certificate:
        pem = tmp_path / "own.pem"
        command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=yoke-cluster"
        subprocess.run([*command.split(), "-keyout", pem, "-out", pem], check=True)
        context.load_cert_chain(pem)
    answer = b""  # An HTTP/2 server begins with its settings, unasked.
    connection = context.wrap_socket(connect(waiting))
    with connection, contextlib.suppress(ssl.SSLError, ConnectionError):
        answer = connection.recv(1)
    assert answer == b""


def record_connections(listener, cluster, recordings):
    """Passes one connection on to the cluster, and keeps what the host sends."""
    host, coordinator = listener.accept()[0], connect(cluster)
    with host, coordinator, contextlib.suppress(ConnectionError):
        while ready := select.select([host, coordinator], [], [], 60)[0]:
            if not (data := ready[0].recv(65536)):
                return
            (coordinator if ready[0] is host else host).sendall(data)
            recordings += [data] if ready[0] is host else []


def test_a_replayed_handshake_is_refused(waiting):
    before, recordings = count_joins(waiting), []
    with socket.create_server((waiting.network.address(0), 0)) as listener:
        recorder = threading.Thread(target=record_connections, args=(listener, waiting, recordings))
        recorder.start()
        host = waiting.join(1, address="{}:{}".format(*listener.getsockname()))
        host.await_log("joined")
        assert host.stop() == 0
        recorder.join()
    recording = b"".join(recordings)
    assert b"attn_q" not in recording  # The offer names every tensor.
    with connect(waiting) as connection, contextlib.suppress(ConnectionError):
        connection.sendall(recording)
        while connection.recv(65536):  # Times out, unless the coordinator hangs up.
            pass
    assert count_joins(waiting) == before + 1


def test_a_key_may_differ_in_white_space(waiting, key):
    with open(waiting.key, "rb") as original:
        key.write_bytes(b"\xef\xbb\xbf" + original.read().strip() + b"\r\n\r\n")
    host = waiting.join(1, key=key)
    host.await_log("joined")
    assert host.stop() == 0


def test_other_weights_are_refused_by_name(waiting, tmp_path):
    content = bytearray(TINY.read_bytes())
    content[-100] ^= 1
    other = tmp_path / "other.gguf"
    other.write_bytes(content)
    cause = r'other weights than the coordinator: the tensor "\S+\.weight" differs'
    assert re.search(cause, error_of(waiting.join(1, "--model", other)))
    waiting.server.await_log(cause)


def test_a_host_with_the_wrong_kind_of_device_is_refused(waiting, monkeypatch):
    before = count_joins(waiting)
    monkeypatch.setattr(waiting, "devices", ["--devices", 0])
    assert "its --devices is 0, but the server runs on the CPU" in error_of(waiting.join(1))
    assert count_joins(waiting) == before


def test_another_version_is_refused_by_name(waiting, tmp_path):
    version = run_yoke("--version").stdout.split()[1]
    other = re.sub(r"\d", "9", version)
    program = tmp_path / "yoke"
    program.write_bytes(YOKE.read_bytes().replace(f"{version}\0".encode(), f"{other}\0".encode()))
    program.chmod(0o700)
    error = error_of(waiting.join(1, program=program))
    assert f"version {other}" in error and f"coordinator has {version}" in error


def test_the_port_of_an_api_is_told_from_the_clusters(waiting, key):
    address = "{}:{}".format(*waiting.server.http_address)
    with Process("join", address, "--cluster-key-file", key) as host:
        assert "not the port of --cluster" in error_of(host)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--hosts", 2], "--hosts 2 needs --cluster"),
        (["--cluster", "127.0.0.1:0"], "--cluster needs --hosts"),
        (["--hosts", 2, "--cluster", "127.0.0.1:0"], "--cluster-key-file"),
        (["--hosts", 2, "--cluster", "nowhere", "KEY"], "--cluster needs HOST:PORT"),
        (["--hosts", 17, "--cluster", "127.0.0.1:0", "KEY"], "--hosts is 17"),
        (["TWO", "--ranks", 1], "--ranks is 1"),
        (["TWO", "--ranks", "auto"], "--ranks auto"),
        (["TWO", "--subset", 1], "--subset"),
        (["TWO", "--cold-node", "auto"], "--cold-node"),
        (["TWO", "--prompt-path", "shared"], "--prompt-path shared"),
        (["TWO", "--conversation-dir", "unused"], "--conversation-dir"),
        (["TWO", "--idle-unload", 5], "--idle-unload"),
        (["TWO", "--add-model", f"other={TINY}"], "--add-model"),
        (["--split", "hybrid"], "--split hybrid needs several hosts"),
    ],
)
def test_a_bad_start_is_refused_before_any_host_is_awaited(options, cause, key):
    words = {"KEY": ["--cluster-key-file", key]}
    words["TWO"] = ["--hosts", 2, "--cluster", "127.0.0.1:0", *words["KEY"]]
    options = [word for option in options for word in words.get(option, [option])]
    assert cause in refusal("serve", TINY, *CPU, *FREE_PORTS, *options)


def test_a_host_needs_a_key_of_some_length(key):
    assert "--cluster-key-file" in refusal("join", "127.0.0.1:0", statuses=[1])
    key.write_text("hunter2\n")
    error = refusal("join", "127.0.0.1:0", "--cluster-key-file", key, statuses=[1])
    assert "at least 16 bytes" in error and "hunter2" not in error
