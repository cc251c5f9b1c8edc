"""The batch script under a real Slurm, whose two nodes are network namespaces."""

import contextlib
import os
import re
import socket
import subprocess
from types import SimpleNamespace

import pytest
import requests
from daemons import daemon
from harness import CPU, HELLO, ROOT, TINY, YOKE, Server, environment, wait_until
from namespaces import Network

pytestmark = pytest.mark.skipif(
    not os.environ.get("YOKE_NAMESPACES"), reason="tests/platforms.sh runs this as root"
)
SETTINGS = """ClusterName=test
SlurmctldHost={host}({controller})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
ProctrackType=proctrack/linuxproc
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/spool-%n
SlurmdParameters=config_overrides
NodeName=node1 NodeHostname=node1 NodeAddr={first}
NodeName=node2 NodeHostname=node2 NodeAddr={second}
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture
def slurm(tmp_path):
    env = environment(SLURM_CONF=f"{tmp_path}/slurm.conf", PATH=f"{YOKE.parent}:{os.defpath}")

    def run(*command):
        result = subprocess.run(
            list(map(str, command)),
            env=env,
            cwd=tmp_path,
            capture_output=True,
            text=True,
            check=False,
        )
        return result.stdout.strip()

    def start(name, *command):
        settings = f"SLURM_CONF={env['SLURM_CONF']}"
        stack.enter_context(daemon(tmp_path / f"{name}.log", "env", settings, *command))

    with Network(3) as network, contextlib.ExitStack() as stack:
        controller, first, second = map(network.address, range(3))
        host = socket.gethostname().partition(".")[0]
        (tmp_path / "slurm.conf").write_text(
            SETTINGS.format(
                host=host, controller=controller, first=first, second=second, folder=tmp_path
            )
        )
        (tmp_path / "munge.key").write_bytes(os.urandom(64))
        files = [f"--{name}-file={tmp_path}/munge.{name}" for name in ("key", "pid", "seed")]
        start("munge", "munged", "-F", "--force", f"--socket={tmp_path}/munge.socket", *files)
        wait_until((tmp_path / "munge.socket").exists)
        start("controller", "slurmctld", "-D")
        for node in (1, 2):
            # Unlike `ip netns exec`, this leaves /sys/fs/cgroup mounted, which slurmd needs.
            enter = ["nsenter", f"--net=/run/netns/{network.names[node]}"]
            start(f"node{node}", *enter, "slurmd", "-D", "-N", f"node{node}")
        wait_until(lambda: run("sinfo", "--noheader", "--format=%D %T") == "2 idle", 90)
        try:
            yield SimpleNamespace(run=run, first_node=first)
        finally:
            run("scancel", "--user=root")
            wait_until(lambda: not run("squeue", "--noheader"), 60)


def test_a_job_on_two_nodes_answers_and_drains(slurm, tmp_path):
    options = [*CPU, "--ranks", 2, "--split", "layer", "--context", 1024]
    body = {"messages": HELLO, "temperature": 0, "max_tokens": 500, "ignore_eos": True}
    with Server(TINY, *options) as one_host:
        expected = one_host.choice(**body)["message"]["content"]

    log = tmp_path / "job.log"
    log.touch()
    script = [ROOT / "deploy/slurm/yoke.sbatch", TINY, *options]
    listening = ["--http", f"{slurm.first_node}:8080", "--no-auth"]
    job = slurm.run("sbatch", "--parsable", "--nodes=2", f"--output={log}", *script, *listening)
    url = wait_until(lambda: re.search(r"ready in .* on (http://\S+)", log.read_text()), 90)[1]
    with requests.Session() as session:
        session.trust_env = False  # No proxy.
        plan = session.get(url + "/status").json()["plan"]
        assert [rank["host"] for rank in plan["ranks"]] == [0, 1]
        url += "/v1/chat/completions"
        assert session.post(url, json=body).json()["choices"][0]["message"]["content"] == expected
        stream = session.post(url, json={**body, "n": 64, "stream": True}, stream=True)
        slurm.run("scancel", "--batch", "--signal=TERM", job)
        assert stream.text.count('"finish_reason":"length"') == 64
    wait_until(lambda: "JobState=COMPLETED" in slurm.run("scontrol", "show", "job", job), 60)
