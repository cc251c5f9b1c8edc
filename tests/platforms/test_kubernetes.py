"""The manifests, as a real API server admits them. With no kubelet, no pod starts."""

import json
import re
import shutil
import subprocess

import pytest
from daemons import daemon, free_port
from harness import ROOT, wait_until

pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, ["etcd", "kube-apiserver", "kubectl"])),
    reason="etcd, kube-apiserver or kubectl is not on PATH",
)


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kubernetes")
    store, peer, port = f"http://127.0.0.1:{free_port()}", free_port(), free_port()
    subprocess.run(["openssl", "genrsa", "-out", folder / "key"], check=True)
    (folder / "tokens").write_text("token,admin,1,system:masters\n")
    etcd = [
        "etcd",
        f"--data-dir={folder}/etcd",
        f"--listen-client-urls={store}",
        f"--advertise-client-urls={store}",
        f"--listen-peer-urls=http://127.0.0.1:{peer}",
    ]
    server = [
        "kube-apiserver",
        f"--etcd-servers={store}",
        f"--cert-dir={folder}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--secure-port={port}",
        f"--token-auth-file={folder}/tokens",
        "--service-account-issuer=test",
        f"--service-account-key-file={folder}/key",
        f"--service-account-signing-key-file={folder}/key",
    ]
    client = [
        "kubectl",
        "--kubeconfig=/dev/null",
        f"--server=https://127.0.0.1:{port}",
        f"--certificate-authority={folder}/apiserver.crt",
        f"--cache-dir={folder}/cache",
        "--token=token",
        "--warnings-as-errors",
    ]

    def run(*arguments):
        return subprocess.check_output([*client, *arguments], text=True)

    def is_ready():
        command = [*client, "get", "--raw=/readyz"]
        return subprocess.run(command, capture_output=True, check=False).returncode == 0

    with daemon(folder / "etcd.log", *etcd), daemon(folder / "server.log", *server):
        wait_until(is_ready, 120)
        yield run


def apply(kubectl, name):
    """The objects by kind and name, from a namespace that admits only unprivileged pods."""
    kubectl("create", "namespace", name)
    kubectl("label", "namespace", name, "pod-security.kubernetes.io/warn=restricted")
    folder = ROOT / "deploy/kubernetes" / name
    made = kubectl("apply", "--namespace", name, "--validate=strict", "-k", folder, "-o", "json")
    return {(each["kind"], each["metadata"]["name"]): each for each in json.loads(made)["items"]}


def selects(selector, stateful_set):
    return selector.items() <= stateful_set["spec"]["template"]["metadata"]["labels"].items()


def container(stateful_set):
    (only,) = stateful_set["spec"]["template"]["spec"]["containers"]
    return only


def test_one_pod_has_time_to_drain(kubectl):
    objects = apply(kubectl, "base")
    server = objects["StatefulSet", "yoke"]
    assert selects(objects["Service", "yoke"]["spec"]["selector"], server)
    (settings,) = (each["data"]["yoke.conf"] for each in objects.values() if "data" in each)
    drain = int(re.search(r"drain-timeout = (\d+)", settings)[1])
    pause = container(server)["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert pause + drain < server["spec"]["template"]["spec"]["terminationGracePeriodSeconds"]


def test_a_client_stays_on_one_replica(kubectl):
    objects = apply(kubectl, "replicas")
    server = objects["StatefulSet", "yoke"]
    assert server["spec"]["replicas"] == 3
    assert objects["Service", "yoke"]["spec"]["sessionAffinity"] == "ClientIP"
    budget = objects["PodDisruptionBudget", "yoke"]
    assert selects(budget["spec"]["selector"]["matchLabels"], server)


def test_members_find_the_server_and_get_no_requests(kubectl):
    objects = apply(kubectl, "hosts")
    server, members = objects["StatefulSet", "yoke"], objects["StatefulSet", "yoke-member"]
    arguments = container(server)["args"]
    assert int(arguments[arguments.index("--hosts") + 1]) == members["spec"]["replicas"] + 1
    name = container(members)["args"][1].partition(":")[0]
    assert objects["Service", name]["spec"]["publishNotReadyAddresses"]
    for service in (name, "yoke"):
        selector = objects["Service", service]["spec"]["selector"]
        assert selects(selector, server) and not selects(selector, members)
    assert not {"readinessProbe", "livenessProbe"} & container(members).keys()
    guarded = objects["NetworkPolicy", "yoke-cluster"]["spec"]["podSelector"]["matchLabels"]
    assert selects(guarded, server) and selects(guarded, members)
