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


def measure(model, rate):
    """A token's time on one host, and the time that the link adds: measured, and predicted."""
    with Cluster(model, 2, *OPTIONS, joins=False) as cluster:
        cluster.network.limit(1, rate)
        cluster.join(1)
        cluster.await_ready()
        with on_cores(0, 1):
            alone = cluster.enter_context(Server(model, *CPU, *OPTIONS))
        times = {alone: [], cluster.server: []}
        for seed in range(20):  # In turns, so that both meet the same noise.
            for server, seconds in times.items():
                seconds += token_seconds(server, seed)
        one, two = (statistics.median(seconds) for seconds in times.values())
        steps = [server.status()["plan"]["prediction"]["decode_steps"][0] for server in times]
    predicted = steps[1]["exchange_seconds"] - steps[0]["exchange_seconds"]
    print(
        f"\n{rate}: {one * 1e3:.2f} ms a token on one host, {two * 1e3:.2f} on two; the link adds "
        f"{(two - one) * 1e3:.2f} ms ({1 - one / two:.1%} lost), predicted {predicted * 1e3:.2f}"
    )
    return one, two - one, predicted


def test_a_gigabit_link_costs_under_a_tenth(model):
    one, added, _ = measure(model, "1gbit")
    assert added / (one + added) < 0.1


def test_the_plan_predicts_what_a_link_costs(model):
    """At 1 Gbit/s the loss is as small as the noise, so the link is a slower one."""
    _, added, predicted = measure(model, "10mbit")
    assert predicted == pytest.approx(added, rel=0.2)
