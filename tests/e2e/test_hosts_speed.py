"""What a slow link costs the layer split. Only tests/hosts.sh runs this, on an idle machine."""

import statistics
import time

import pytest
from harness import CPU, Server
from hosts import IN_NAMESPACES, Cluster, on_cores
from synthetic import make_model, make_prompt

pytestmark = pytest.mark.skipif(not IN_NAMESPACES, reason="needs tests/hosts.sh")

VOCABULARY = 8192
OPTIONS = ["--ranks", 2, "--split", "layer", "--context", 256, "--speculate", "off"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Four of Qwen3-30B-A3B's 48 layers: one core then takes about as long as a GPU for all."""
    path = tmp_path_factory.mktemp("speed") / "model.gguf"
    make_model(path, "--layers", 4, "--vocabulary", VOCABULARY)
    yield path
    path.unlink()


def token_seconds(server, seed):
    """The time between each two tokens of a reply."""
    body = {"prompt": make_prompt(4, seed, VOCABULARY), "max_tokens": 24, "ignore_eos": True}
    reply = server.post({**body, "temperature": 0, "stream": True}, stream=True)
    times = [time.monotonic() for line in reply.iter_lines(None) if line.startswith(b"data: {")]
    return [later - earlier for earlier, later in zip(times[1:-2], times[2:-1], strict=True)]


def medians(*set_ups):
    """A token's time in each. They take turns, so that all meet the same noise."""
    times = [[] for _ in set_ups]
    for seed in range(20):
        for set_up, seconds in zip(set_ups, times, strict=True):
            seconds += token_seconds(set_up(), seed)
    return [statistics.median(seconds) for seconds in times]


def start(cluster, rate, mtu=1500):
    """Returns what the plan predicts a token to lose in all, and to control messages."""
    cluster.network.limit(1, rate, mtu)
    cluster.join(1)
    cluster.await_ready()
    prediction = cluster.server.status()["plan"]["prediction"]
    figures = {figure["name"]: figure["value"] for figure in prediction["figures"]}
    return prediction["decode_steps"][0]["exchange_seconds"], figures["control messages"]


def compare_with_one_host(model):
    """A token's time on one host, what it loses on two, and what the plan predicts it to lose."""
    with Cluster(model, 2, *OPTIONS, joins=False) as cluster:
        predicted, control = start(cluster, "1gbit")
        with on_cores(0, 1):
            alone = cluster.enter_context(Server(model, *CPU, *OPTIONS))
        one, two = medians(lambda: alone, lambda: cluster.server)
    print(f"\n1gbit: {one:.5f} s on one host, +{two - one:.5f} s on two;", end=" ")
    print(f"predicted +{predicted:.5f} s, with {control:.5f} s for control messages")
    return one, two - one, predicted


def test_a_gigabit_link_costs_under_a_tenth_as_predicted(model):
    """The loss is a small difference of two times, so it varies from start to start."""
    starts = [compare_with_one_host(model) for _ in range(5)]
    one, loss, predicted = map(statistics.median, zip(*starts, strict=True))
    assert loss / (one + loss) < 0.1
    assert predicted == pytest.approx(loss, rel=0.2)


def test_the_plan_predicts_what_a_link_costs(model):
    """The same workers run with and without a limit, so the control messages cost both the same.

    Small packets keep the burst that passes at once to a small part of a token's activations.
    """
    mtu = 256
    with Cluster(model, 2, *OPTIONS, joins=False) as cluster:
        whole, control = start(cluster, "10mbit", mtu)
        predicted = whole - control

        def limited(rate):
            cluster.network.limit(1, rate, mtu)
            return cluster.server

        fast, slow = medians(lambda: limited("10gbit"), lambda: limited("10mbit"))
    print(f"\n10mbit: {slow:.5f} s, against {fast:.5f} s at 10gbit; predicted +{predicted:.5f} s")
    assert predicted == pytest.approx(slow - fast, rel=0.2)
