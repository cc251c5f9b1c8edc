"""Network namespaces that stand in for hosts. They need root, and `ip` and `tc` from iproute2."""

import os
import subprocess


def run(command):
    subprocess.run(command.split(), check=True)


class Network:
    """A switch in this process's namespace, which is host 0, and a namespace for each further host.

    Start the process under `unshare --net`, so that the machine's own network is left alone.
    """

    def __init__(self, hosts):
        self.names = {host: f"yoke-{os.getpid()}-{host}" for host in range(1, hosts)}

    def __enter__(self):
        run("ip link set lo up")
        run("ip link add switch up type bridge")
        run(f"ip address add {self.address(0)}/24 dev switch")
        for host, name in self.names.items():
            run(f"ip netns add {name}")
            run(f"ip link add port{host} master switch up type veth peer name eth0 netns {name}")
            run(f"ip -n {name} address add {self.address(host)}/24 dev eth0")
            run(f"ip -n {name} link set eth0 up")
            run(f"ip -n {name} link set lo up")
        return self

    def __exit__(self, *_):
        for host, name in self.names.items():
            run(f"ip link delete port{host}")
            run(f"ip netns delete {name}")
        run("ip link delete switch")

    def address(self, host):
        return f"192.0.2.{host + 1}"  # A range that is reserved for examples.

    def prefix(self, host):
        """What runs a command on that host."""
        return ["ip", "netns", "exec", self.names[host]] if host > 0 else []

    def set_connected(self, host, is_connected):
        """Off the switch, a host's packets vanish, and neither side gets an error."""
        run(f"ip link set port{host} {'master switch' if is_connected else 'nomaster'}")

    def limit(self, host, rate, mtu=1500):
        """In both directions, as in "1gbit". A burst of two packets still passes at once."""
        bucket = f"root tbf rate {rate} burst {2 * mtu + 100} latency 50ms"
        for namespace, device in (("", f"port{host}"), (f"-n {self.names[host]}", "eth0")):
            run(f"ip {namespace} link set {device} mtu {mtu}")
            run(f"tc {namespace} qdisc replace dev {device} {bucket}")
