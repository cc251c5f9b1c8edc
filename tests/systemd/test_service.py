"""The Debian package, in a guest that has only systemd and what the package depends on.

See systemd.sh. The tests run in their order, and each leaves the guest as the next one needs it.
"""

import hashlib
import json
import platform
import shlex
import shutil
import subprocess
import time

import pytest
from guest import SHELL, Machine
from harness import ROOT, TINY

SHELL_UNIT = """[Service]
ExecStart=/bin/bash /shell
StandardInput=tty-force
StandardOutput=tty
TTYPath=/dev/ttyS0
"""
MODEL = "/home/user/my model.gguf"
SETTINGS = [f"model = {MODEL}", "ranks = 2", "split = tensor", "context = 4096"]
ASK = "echo Hello | yoke chat --temperature 0 --max-tokens"


def make_base(package):
    field = subprocess.check_output(["dpkg-deb", "--field", package, "Depends"], text=True)
    needs = [need.split()[0] for need in field.split(",")] + ["systemd-sysv", "dbus", "udev", "acl"]
    base = ROOT / f".cache/guest/{hashlib.sha256(str(needs).encode()).hexdigest()[:12]}.tar"
    if not base.exists():
        release = platform.freedesktop_os_release()["VERSION_CODENAME"]
        options = ["--quiet", "--variant=apt", "--format=tar", "--include=" + ",".join(needs)]
        subprocess.run(["mmdebstrap", *options, release, f"{base}.part"], check=True)
        shutil.move(f"{base}.part", base)
    return base


class Guest(Machine):
    def show(self, name, unit="yoke"):
        return self.run(f"systemctl show --value --property {name} {unit}").strip()

    def journal(self, unit="yoke"):
        return self.run(
            f"journalctl --sync; journalctl --no-pager --output cat --unit {unit} | cat"
        )

    def write(self, path, *lines):
        self.run(f"mkdir -p $(dirname {path}); printf '%s\\n' {shlex.join(lines)} >{path}")

    def workers(self):
        found = self.run("grep -lx yoke-worker /proc/[0-9]*/comm 2>/dev/null | cut -d/ -f3")
        return found.split()

    def status(self, options=""):
        return json.loads(self.run(f"yoke status --json {options} | cat"))

    def await_that(self, condition):
        deadline = time.monotonic() + 300
        while not condition():
            assert time.monotonic() < deadline, self.journal()
            time.sleep(0.5)

    def fail_to_start(self):
        self.run("systemctl start yoke", status=1)
        self.run("systemctl stop yoke; systemctl reset-failed")
        return [line for line in self.journal().splitlines() if "yoke: error" in line][-1]


@pytest.fixture(scope="module")
def guest(tmp_path_factory):
    package = max(ROOT.glob("build/yoke_*.deb"), key=lambda path: path.stat().st_mtime)
    root = tmp_path_factory.mktemp("root")
    subprocess.run(["tar", "-xf", make_base(package), "-C", root], check=True)
    shutil.copy(package, root / "yoke.deb")
    (root / "home/user").mkdir(mode=0o750)
    shutil.copy(TINY, root / MODEL[1:])
    (root / "shell").write_text("export SYSTEMD_COLORS=0 SYSTEMD_PAGER=\n" + SHELL)
    (root / "etc/systemd/system/shell.service").write_text(SHELL_UNIT)
    quiet = "systemd.show_status=0 systemd.mask=serial-getty@ttyS0.service loglevel=0"
    machine = Guest(root, f"{quiet} systemd.wants=shell.service")
    yield machine
    machine.close()
    shutil.rmtree(root)


def test_it_installs(guest):
    guest.run("dpkg --install /yoke.deb")
    assert guest.run("systemd-analyze verify yoke.service yoke@1.service yoke-join.service") == ""
    guest.run("test -f /usr/share/yoke/proto/inference.proto")
    assert "model = ..." in guest.fail_to_start()


def test_a_wrong_key_is_named(guest):
    guest.write("/etc/yoke/yoke.conf", *SETTINGS, "paralel = 2")
    error = guest.fail_to_start()
    assert "/etc/yoke/yoke.conf:5" in error and '"parallel"' in error


def test_the_fix_for_a_closed_home_folder_works(guest):
    guest.write("/etc/yoke/yoke.conf", *SETTINGS)
    guest.run(guest.fail_to_start().partition("sudo ")[2])
    guest.run("systemctl start yoke")
    assert guest.show("StatusText").startswith("serving my model on http://127.0.0.1:8080")
    assert guest.run(f"{ASK} 20").strip()


def test_the_sandbox_allows_what_yoke_needs(guest):
    assert "warning" not in guest.journal()
    policies = set()
    for pid in guest.workers():
        status = guest.run(f"cat /proc/{pid}/status")
        assert "NoNewPrivs:\t1" in status and "Seccomp:\t2" in status and "Uid:\t0" not in status
        assert "unlimited" in guest.run(f"grep 'locked memory' /proc/{pid}/limits")
        policies.add(guest.run(f"head -n 1 /proc/{pid}/numa_maps").split()[1])
    assert policies == {"bind:0", "bind:1"}
    main = guest.show("MainPID")
    assert guest.run(f"head -n 1 /proc/{main}/numa_maps").split()[1] == "default"
    inside = f"nsenter --target {main} --mount setpriv --reuid yoke --regid yoke --clear-groups"
    guest.run(f"{inside} touch /var/lib/yoke/a /var/cache/yoke/a")
    guest.run(f"{inside} touch /var/tmp/a", status=1)


def test_a_killed_worker_costs_no_token(guest):
    main, expected = guest.show("MainPID"), guest.run(f"{ASK} 300 | cat")
    before = int(guest.status()["generated_tokens"])
    frozen, killed = guest.workers()
    guest.run(f"kill -STOP {frozen}; ({ASK} 300 >/tmp/reply; touch /tmp/done) &")
    guest.await_that(lambda: guest.status()["running_requests"] == 1)
    guest.run(f"kill -KILL {killed}; until [ -e /tmp/done ]; do sleep 1; done")
    assert guest.run("cat /tmp/reply") == expected
    status = guest.status()
    assert status["restarts"] == "1" and int(status["generated_tokens"]) == 2 * before - 20
    assert guest.show("MainPID") == main


def test_the_watchdog_catches_a_frozen_coordinator(guest):
    """With the unit's own WatchdogSec, after it has been fed for longer than that."""
    time.sleep(95)
    assert guest.show("NRestarts") == "0"
    main, workers = guest.show("MainPID"), guest.workers()
    guest.run(f"kill -STOP {main}")
    guest.await_that(lambda: guest.show("NRestarts") == "1" and guest.show("SubState") == "running")
    assert "Watchdog timeout" in guest.journal() and not set(workers) & set(guest.workers())
    assert guest.run(f"{ASK} 20").strip()


def test_a_clean_stop(guest):
    guest.run("systemctl stop yoke")
    assert (guest.show("Result"), guest.show("ExecMainStatus")) == ("success", "0")
    assert guest.workers() == [] and guest.run("find /dev/shm /run -ipath '*yoke-*'") == ""


def test_the_key_comes_from_a_credential(guest):
    guest.write("/etc/credstore/yoke.api-key", "open-sesame")
    guest.run("chmod 600 /etc/credstore/yoke.api-key; systemctl start yoke")
    assert "API key" in guest.run("yoke status", status=1)
    assert guest.status("--api-key-file /etc/credstore/yoke.api-key")["state"] == "STATE_READY"
    assert "open-sesame" not in guest.journal()
    guest.run("systemctl stop yoke; rm /etc/credstore/yoke.api-key")


def test_a_host_joins_with_the_key_from_a_credential(guest):
    cluster = "cluster = 127.0.0.1:50050"
    guest.write("/etc/credstore/yoke.cluster-key", "0123456789abcdef")
    guest.write("/etc/yoke/yoke.conf", *SETTINGS, "hosts = 2", cluster)
    guest.write("/etc/yoke/join.conf", cluster)
    guest.run("systemctl start yoke-join; systemctl start yoke || ! journalctl -n 30 -o cat")
    assert [rank["host"] for rank in guest.status()["plan"]["ranks"]] == [0, 1]
    assert guest.run(f"{ASK} 20").strip()
    guest.run("systemctl stop yoke yoke-join")
    assert guest.show("Result", "yoke-join") == "success" and guest.workers() == []


def test_two_instances_start_at_once(guest):
    for name in (1, 2):
        guest.write(f"/etc/yoke/{name}.conf", SETTINGS[0], f"context = {100 * name}")
    guest.run("systemctl start yoke@1 yoke@2")
    for name in (1, 2):
        assert f":{8080 + name} " in guest.show("StatusText", f"yoke@{name}")
        assert guest.status(f"--grpc 127.0.0.1:{50051 + name}")["plan"]["context"] == 100 * name


def test_an_upgrade_restarts_and_a_purge_keeps_the_settings(guest):
    main = guest.show("MainPID", "yoke@1")
    guest.run("dpkg --install /yoke.deb")
    guest.await_that(lambda: guest.show("MainPID", "yoke@1") not in ("0", main))
    guest.run("dpkg --purge yoke")
    assert guest.workers() == [] and MODEL in guest.run("cat /etc/yoke/yoke.conf")
