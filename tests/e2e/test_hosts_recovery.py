"""Hosts that die, freeze or are cut off. YOKE_FAULTS sets how many faults each set-up gets."""

import contextlib
import functools
import itertools
import os
import random
import re
import shutil
import signal

import pytest
from harness import (
    CPU,
    FREE_PORTS,
    REFERENCE,
    TINY,
    YOKE,
    Process,
    error_lines,
    frozen,
    run_yoke,
    wait_until,
)
from hosts import IN_NAMESPACES, Cluster, error_of, on_cores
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


def yoke_with_worker(folder, script):
    """A copy of the program, whose worker is that shell script."""
    worker = folder / "yoke-worker"
    worker.write_text(f"#!/bin/sh\n{script}\n")
    worker.chmod(0o700)
    return shutil.copy(YOKE, folder)


def test_a_host_that_is_lost_during_the_link_test_is_named(tmp_path):
    with Cluster(TINY, 2, "--context", 256, joins=False) as cluster:
        host = cluster.join(1, program=yoke_with_worker(tmp_path, "exec sleep 60"))
        wait_until(host.workers, 60)
        assert host.stop() == 0
        cluster.server.await_log(r"waiting for host 1 \(")
        health = cluster.server.request("GET", "/health").json()
        assert health["activity"].endswith(f" at {cluster.network.address(1)})")
        cluster.join(1)
        cluster.await_ready()


def test_a_host_whose_workers_cannot_start_is_sent_away(tmp_path):
    broken = yoke_with_worker(tmp_path, "exit 7")
    with Cluster(TINY, 2, "--context", 256, "--max-restarts", 1, joins=False) as cluster:
        for _ in ("at the start", "in a recovery"):
            host = cluster.join(1, program=broken)
            assert host.process.wait(60) == 1
            assert re.search("its ranks keep failing: .*rank 1.* 7", error_lines(host.log)[0])
            host = cluster.join(1)
            wait_until(lambda: cluster.server.request("GET", "/health").ok, 60)
            decode(cluster.server, [1], 4)
            assert host.stop() == 0


def test_a_host_whose_workers_keep_dying_is_sent_away():
    with Cluster(TINY, 2, "--context", 256, "--max-restarts", 1) as cluster:
        host = cluster.hosts[1]
        strike(host, signal.SIGKILL)
        await_health(cluster.server)
        os.kill(host.workers()[0], signal.SIGKILL)
        assert host.process.wait(60) == 1 and "keep failing" in error_lines(host.log)[0]
        cluster.join(1)
        decode(cluster.server, [1], 4)


def test_a_host_may_leave_an_idle_server_more_often_than_max_restarts():
    with Cluster(TINY, 2, "--context", 256, "--max-restarts", 1) as cluster:
        for _ in range(3):
            assert cluster.hosts[1].stop() == 0
            await_absence(cluster, 1)
            cluster.join(1)
            await_health(cluster.server)
        decode(cluster.server, [1], 4)


def test_a_successor_runs_the_ranks_on_its_own_cores():
    with Cluster(TINY, 2, "--context", 256) as cluster:
        reply = decode(cluster.server, [1], 8)
        assert cluster.hosts[1].stop() == 0
        cluster.cores_of = lambda _host: on_cores(0)
        host = cluster.join(1)
        assert decode(cluster.server, [1], 8) == reply
        assert os.sched_getaffinity(host.workers()[0]) == os.sched_getaffinity(host.process.pid)


def test_a_server_that_stops_does_not_call_its_hosts_lost():
    with Cluster(TINY, 2, "--context", 256) as cluster:
        assert cluster.server.stop() == 0 and "is gone" not in cluster.server.log


def test_a_server_that_waits_for_a_host_still_stops():
    with Cluster(TINY, 2, "--context", 256) as cluster:
        assert cluster.hosts[1].stop() == 0
        await_absence(cluster, 1)
        assert cluster.server.stop() == 0 and cluster.server.members() == []


def test_a_server_whose_file_is_replaced_while_it_waits_does_not_start(tmp_path):
    model = shutil.copy(TINY, tmp_path)
    content = bytearray(TINY.read_bytes())
    content[-100] ^= 1
    (tmp_path / "new").write_bytes(content)
    with Cluster(model, 2, "--context", 256, joins=False) as cluster:
        cluster.server.await_log("waiting for 1 more host")
        (tmp_path / "new").rename(model)
        cluster.join(1, "--model", TINY)
        assert "the file has been replaced" in error_of(cluster.server)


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
