"""Hosts that die, freeze or are cut off. YOKE_FAULTS sets how many faults each set-up gets."""

import contextlib
import functools
import itertools
import os
import random
import shutil
import signal

import pytest
from harness import (
    CPU,
    FREE_PORTS,
    REFERENCE,
    TINY,
    Process,
    error_lines,
    frozen,
    run_yoke,
    wait_until,
)
from hosts import IN_NAMESPACES, Cluster
from scoring import decode
from test_recovery import await_health, make_streams, run_under_faults, strike

QUICK = ["--worker-timeout", 2]


def await_absence(cluster, host):
    """Until health and `yoke status` both name the host."""
    server = cluster.server

    def reason():
        return server.request("GET", "/health").json().get("reason", "")

    wait_until(lambda: reason().startswith("waiting for host"), 60)
    assert reason().endswith(f" at {cluster.network.address(host)})")
    assert reason() in run_yoke("status", "--grpc", server.grpc).stdout


def kill_worker(cluster, host):
    strike(cluster.hosts[host], signal.SIGKILL)


def kill_host(cluster, host):
    cluster.hosts[host].stop(signal.SIGKILL)
    await_absence(cluster, host)
    cluster.join(host)


def freeze_host(cluster, host):
    with contextlib.ExitStack() as stack:
        for pid in cluster.hosts[host].members():
            stack.enter_context(frozen(pid))
        await_absence(cluster, host)


def cut_off(cluster, host):
    cluster.network.set_connected(host, False)
    await_absence(cluster, host)
    cluster.network.set_connected(host, True)


@pytest.mark.parametrize(
    ("model", "hosts", "options"),
    [("qwen3moe", 2, ["--split", "tensor"]), ("qwen4exp", 3, ["--ranks", 4, "--split", "hybrid"])],
)
def test_random_faults_change_no_token(model, hosts, options):
    kinds = [kill_worker, kill_host, freeze_host] + [cut_off] * IN_NAMESPACES
    count = int(os.environ.get("YOKE_FAULTS", len(kinds)))
    rng = random.Random(model)
    with Cluster(REFERENCE / f"{model}.gguf", hosts, *options, *QUICK) as cluster:
        faults = [
            functools.partial(kind, cluster, rng.randrange(1, hosts))
            for kind in itertools.islice(itertools.cycle(kinds), count)
        ]
        rng.shuffle(faults)
        streams = make_streams(cluster.server, max_tokens=100)
        undisturbed = [stream.read_reply() for stream in streams]
        run_under_faults(cluster.server, streams, faults, rng)
        for stream, expected in zip(streams, undisturbed, strict=True):
            assert stream.replies and all(reply == expected for reply in stream.replies)
        assert int(cluster.server.status()["restarts"]) >= count
        print(f"{count} faults, {sum(len(stream.replies) for stream in streams)} equal replies")


def test_a_host_that_is_lost_during_the_start_is_waited_for():
    with Cluster(TINY, 2, "--context", 256, joins=False) as cluster:
        host = cluster.join(1)
        wait_until(host.workers, 60)
        host.stop(signal.SIGKILL)
        cluster.server.await_log("is gone")
        cluster.join(1)
        cluster.await_ready()
        decode(cluster.server, [1], 4)


def test_a_server_that_waits_for_a_host_still_stops():
    with Cluster(TINY, 2, "--context", 256) as cluster:
        assert cluster.hosts[1].stop() == 0
        await_absence(cluster, 1)
        assert cluster.server.stop() == 0 and cluster.server.members() == []


def test_a_host_leaves_once_its_file_has_other_weights(tmp_path):
    copy = shutil.copy(TINY, tmp_path)
    with Cluster(TINY, 2, "--context", 256, joins=False) as cluster:
        host = cluster.join(1, "--model", copy)
        cluster.await_ready()
        reply = decode(cluster.server, [1], 8)
        with open(copy, "r+b") as file:
            file.seek(-100, os.SEEK_END)
            file.write(b"other")
        assert host.process.wait(30) == 1 and "other weights" in error_lines(host.log)[0]
        cluster.join(1)
        await_health(cluster.server)
        assert decode(cluster.server, [1], 8) == reply


def test_a_host_waits_for_its_coordinator_and_a_spare_for_a_place(tmp_path):
    with Cluster(TINY, 2, "--context", 256) as cluster:
        first, reply = cluster.hosts[1], decode(cluster.server, [1, 2], 8)
        spare = cluster.join(1)
        spare.await_log("no vacant place")
        assert first.stop() == 0
        assert decode(cluster.server, [1, 2], 8) == reply and spare.workers()
        assert cluster.server.stop() == 0
        wait_until(lambda: not spare.workers())

        config = tmp_path / "yoke.conf"
        config.write_text(
            f"hosts = 2\ncluster = {cluster.address}\ncluster-key-file = {cluster.key}"
        )
        with Process(
            "serve", TINY, *CPU, "--context", 256, *FREE_PORTS, "--config", config
        ) as successor:
            successor.await_log("ready in")
