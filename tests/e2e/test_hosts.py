"""Ranks on several hosts give the results of one host."""

import json

import pytest
import test_families
import test_images
from harness import CPU, REFERENCE, TINY, Server
from hosts import IN_NAMESPACES, Cluster
from scoring import (
    F16_CACHE,
    IDENTICAL,
    REFERENCE_LIMITS,
    assert_close,
    assert_decoding_matches,
    assert_replies_score_alike,
    decode,
    decode_in_one_request,
    score,
)
from test_drafts import (
    PROMPT,
    REPETITIVE,
    WITH_HEAD,
    assert_drafts_were_right_and_wrong,
    replies,
    with_head,
)

LIMITS = REFERENCE_LIMITS | test_families.LIMITS
SIZES = ["--context", 1024, "--parallel", 4]
TWO_LAYERS = ["llama", "qwen3moe"]
DENSE = ["llama", "qwen35"]


def layouts_of(name):
    """Hosts, ranks and the split. A run in namespaces has time for more."""
    most_stages = 2 if name in TWO_LAYERS else 3
    few = [(5 - most_stages, 5 - most_stages, "tensor"), (most_stages, most_stages, "layer")]
    more = [(2, 2, "layer"), (3, 3, "tensor"), (2, 3, "tensor"), (most_stages, 5, "hybrid")]
    more += [] if name in DENSE else [(2, 2, "expert"), (3, 3, "expert")]
    return sorted({*few, (2, 4, "hybrid"), *(more if IN_NAMESPACES else [])})


CASES = [(name, *layout) for name in LIMITS for layout in layouts_of(name)]


def check_reference(cluster, name, hosts, ranks):
    expected = json.loads((REFERENCE / f"{name}.json").read_text())
    server = cluster.server
    places = [rank["host"] for rank in server.status()["plan"]["ranks"]]
    assert len(places) == ranks and set(places) == set(range(hosts))
    assert len(server.workers()) == places.count(0)
    assert sum(len(host.workers()) for host in cluster.hosts.values()) == ranks - places.count(0)
    scores = score(server, expected["tokens"])["token_logprobs"][1:]
    assert_close(scores, expected["next_logprob"], LIMITS[name])
    assert_decoding_matches(server, expected, [range(60, 64), range(190, 191)], LIMITS[name])
    assert "warning" not in server.log
    return expected["tokens"]


@pytest.mark.parametrize(
    ("name", "hosts", "ranks", "split"), [*CASES, ("qwen3moe", 3, 3, "expert")]
)
def test_cpu_ranks_match_the_reference(name, hosts, ranks, split):
    options = ["--ranks", ranks, "--split", split, *SIZES]
    with Cluster(REFERENCE / f"{name}.gguf", hosts, *options) as cluster:
        tokens = check_reference(cluster, name, hosts, ranks)
        # A long prompt and several replies keep all stages of a pipeline busy.
        prompts = [tokens[50:] + 3 * tokens, tokens[1:61], tokens[2:3]]
        together = decode_in_one_request(cluster.server, prompts, 8)
        assert_replies_score_alike(cluster.server, prompts, together, IDENTICAL)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "devices", "split"),
    [("qwen3moe", "0", "layer"), ("qwen3moe", "0", "tensor"), ("llama", "0,0", "hybrid")],
)
def test_nccl_ranks_match_the_reference(name, devices, split):
    model, options = REFERENCE / f"{name}.gguf", ["--split", split, *SIZES]
    with Cluster(model, 2, *options, devices=["--devices", devices]) as cluster:
        check_reference(cluster, name, 2, 2 * len(devices.split(",")))


def test_the_network_changes_no_bit_of_an_all_reduce():
    options = ["--ranks", 3, "--split", "tensor", *SIZES]
    with Cluster(TINY, 3, *options) as cluster:
        apart = decode(cluster.server, PROMPT, 40)
        with cluster.cores_of(0), Server(TINY, *CPU, *options) as server:
            assert decode(server, PROMPT, 40) == apart


@pytest.mark.parametrize(
    ("name", "options", "limits"),
    [
        (WITH_HEAD[0], ["--ranks", 4, "--split", "hybrid"], IDENTICAL),
        # With an expert cache, the order of a sum depends on which experts miss.
        (WITH_HEAD[1], ["--split", "layer", "--expert-cache-slots", 6], F16_CACHE),
    ],
)
def test_a_host_drafts_with_the_head_beside_its_own_copy(name, options, limits, tmp_path):
    for folder in ("first", "second"):
        (tmp_path / folder).mkdir()
    model, copy = with_head(name, tmp_path / "first"), with_head(name, tmp_path / "second")
    with Cluster(model, 2, *options, "--speculate", "on", *SIZES, joins=False) as cluster:
        cluster.join(1, "--model", copy)
        cluster.await_ready()
        drafted = decode(cluster.server, PROMPT, 90, **REPETITIVE)
        status = cluster.server.status()
        assert status["plan"]["draft_head"] and int(status["drafts"]["drafted_tokens"]) > 0
        assert_replies_score_alike(cluster.server, [PROMPT], [drafted], limits)


def test_accepted_drafts_change_no_reply():
    """A head with random weights is hardly ever right, but drafts from the context are."""
    options = [TINY, 2, "--ranks", 4, "--split", "hybrid", *SIZES, "--speculate"]
    with Cluster(*options, "off") as plain:
        expected = replies(plain.server)
    with Cluster(*options, "on") as drafting:
        assert replies(drafting.server) == expected
        assert_drafts_were_right_and_wrong(drafting.server)


def test_images_reach_a_pipeline_of_hosts():
    name = test_images.NAMES[0]
    options = ["--ranks", 4, "--split", "hybrid", *test_images.SIZES]
    with Cluster(test_images.DATA / f"{name}.gguf", 2, *options) as cluster:
        test_images.assert_replies_match(cluster.server, list(test_images.CASES[name].values()))


def test_the_plan_measures_the_link_and_names_the_hosts():
    with Cluster(TINY, 2, *SIZES, listen="0.0.0.0:0") as cluster:
        plan = cluster.server.status()["plan"]
        figures = {figure["name"]: figure for figure in plan["prediction"]["figures"]}
        for kind in ("latency", "bandwidth"):
            figure = figures[f"network {kind} of hosts 0 and 1"]
            assert figure["measured"] and figure["value"] > 0
        assert [name.rpartition(" at ")[2] for name in plan["hosts"]] == [
            cluster.network.address(host) for host in range(2)
        ]
        assert f"rank 1: host 1 ({plan['hosts'][1]}), CPU" in cluster.server.log
