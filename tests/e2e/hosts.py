"""A server and the hosts that join it: on loopback, or with YOKE_NAMESPACES in namespaces."""

import contextlib
import os
import secrets
import tempfile

from harness import CPU, YOKE, Process, Server, error_lines
from namespaces import Network

IN_NAMESPACES = "YOKE_NAMESPACES" in os.environ


class Loopback(contextlib.AbstractContextManager):
    def __exit__(self, *_):
        pass

    def address(self, _host):
        return "127.0.0.1"

    def prefix(self, _host):
        return []


@contextlib.contextmanager
def on_cores(*indices):
    """For the processes that start meanwhile. Hosts would otherwise all spin on the same cores."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[index % len(cores)] for index in indices])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


class Cluster(contextlib.ExitStack):
    """With `joins` false, the server is left waiting for its hosts."""

    def __init__(self, model, hosts, *options, devices=CPU, joins=True, listen=None):
        super().__init__()
        self.devices, self.hosts = devices, {}
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            self.network = self.enter_context(Network(hosts) if IN_NAMESPACES else Loopback())
            key = self.enter_context(tempfile.NamedTemporaryFile("w"))  # noqa: SIM115
            print(secrets.token_hex(32), file=key, flush=True)
            self.key = key.name
            listen = listen or f"{self.network.address(0)}:0"
            cluster = ["--hosts", hosts, "--cluster", listen, "--cluster-key-file", self.key]
            with self.cores_of(0):
                server = Server(model, *devices, *cluster, *options, ready=False)
            self.server = self.enter_context(server)
            self.port = int(server.await_log(r"to join at \S+:(\d+)")[1])
            self.address = f"{self.network.address(0)}:{self.port}"
            if joins:
                for host in range(1, hosts):
                    self.join(host)
                self.await_ready()
            on_failure.pop_all()

    def cores_of(self, host):
        return on_cores(host) if self.devices == CPU else contextlib.nullcontext()

    def join(self, host, *options, key=None, address=None, program=YOKE):
        first, *command = *self.network.prefix(host), program, "join", address or self.address
        options = ["--cluster-key-file", key or self.key, *self.devices, *options]
        with self.cores_of(host):
            self.hosts[host] = self.enter_context(Process(*command, *options, program=first))
        return self.hosts[host]

    def await_ready(self):
        self.server.await_log("yoke: ready in", seconds=300)


def error_of(host):
    assert host.process.wait(30) == 1, host.log
    (line,) = error_lines(host.log)
    return line
