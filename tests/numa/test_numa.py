"""CPU ranks on two NUMA nodes, with a model whose experts neither node can hold. See numa.sh."""

import contextlib
import json
import os
import shlex
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from gguf_writer import write_gguf
from guest import Guest
from reciter import SPELLING, as_tensor

LAYERS, EXPERTS, WIDTH = 6, 512, 128
MODEL = "/model.gguf --devices cpu --split tensor --context 256 --parallel 1"
REQUEST = {"prompt": list(range(24)), "max_tokens": 6, "temperature": 0, "logprobs": 3}


def write_model(path):
    """576 MiB of experts."""
    rng = np.random.default_rng(0)

    def matrix(*shape):
        return rng.standard_normal((*shape, WIDTH), np.float32) / np.float32(WIDTH**0.5)

    tensors = {"token_embd": matrix(256), "output_norm": np.ones(WIDTH)}
    for layer in range(LAYERS):
        parts = {f"attn_{name}": matrix(WIDTH) for name in ("q", "k", "v", "output")}
        parts |= {f"ffn_{name}_exps": matrix(EXPERTS, WIDTH) for name in ("gate", "up", "down")}
        parts |= {f"{name}_norm": np.ones(WIDTH) for name in ("attn", "attn_q", "attn_k", "ffn")}
        parts["ffn_gate_inp"] = matrix(EXPERTS)
        tensors |= {f"blk.{layer}.{name}": values for name, values in parts.items()}
    shape = {
        "block_count": LAYERS,
        "context_length": 256,
        "embedding_length": WIDTH,
        "attention.head_count": 1,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e4,
        "expert_count": EXPERTS,
        "expert_used_count": 2,
        "expert_feed_forward_length": WIDTH,
    }
    keys = {
        "general.architecture": "qwen3moe",
        **{f"qwen3moe.{name}": value for name, value in shape.items()},
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.tokens": [*(SPELLING[byte] for byte in range(255)), "Ġw"],
        "tokenizer.ggml.token_type": [1] * 256,
        "tokenizer.ggml.merges": ["Ġ w"],
    }
    write_gguf(path, keys, [as_tensor(name, values) for name, values in tensors.items()])


@pytest.fixture(scope="module")
def guest(tmp_path_factory):
    root, build = tmp_path_factory.mktemp("root"), Path(os.environ["YOKE_BUILD"])
    write_model(root / "model.gguf")
    programs = [build / "bin/yoke", build / "bin/yoke-worker", build / "tests/bin/page_nodes"]
    with contextlib.closing(Guest(root, programs)) as machine:
        yield machine


def observe_worker(guest, pid):
    """The CPUs that its threads may use, and each large mapping's pages by node."""
    lists = guest.run(f"grep -h Cpus_allowed_list /proc/{pid}/task/*/status").split()[1::2]
    rows = [list(map(int, line.split())) for line in guest.run(f"page_nodes {pid}").splitlines()]
    return SimpleNamespace(cpus=set(lists), pages={size: pages for size, *pages in rows})


def serve(guest, options, prefix="", earlier_prompts=()):
    """Answers REQUEST last, and returns what there was to see."""
    guest.run("rm -rf /tmp/*; export CACHE_DIRECTORY=/tmp")  # With no popularity, tiers go by id.
    guest.run(f"{prefix} yoke serve {MODEL} {options} 2>/tmp/log & server=$!")
    try:
        guest.run("until grep -qE 'ready in|error' /tmp/log; do sleep 1; done")
        assert "ready in" in guest.run("cat /tmp/log")
        for prompt in [*earlier_prompts, REQUEST["prompt"]]:
            body = shlex.quote(json.dumps(REQUEST | {"prompt": prompt}))
            post = f"wget -qO- --header 'Content-Type: application/json' --post-data {body}"
            reply = guest.run(f"{post} http://127.0.0.1:8080/v1/completions")
        pids = sorted(map(int, guest.run("pidof yoke-worker").split()))
        return SimpleNamespace(
            choices=reply[reply.index('"choices"') : reply.rindex("]")],
            status=json.loads(guest.run("yoke status --json")),
            workers=[observe_worker(guest, pid) for pid in pids],
            log=guest.run("cat /tmp/log"),
        )
    finally:
        guest.run("kill $server; wait")


def assert_pool_lies_on(seen, rank, name, node):
    (pool,) = (p for p in seen.status["pools"] if (p["rank"], p["name"]) == (rank, name))
    pages = seen.workers[rank].pages[int(pool["bytes"])]
    assert pages[node] >= 0.99 * int(pool["bytes"]) / 4096
    assert [int(pool["pages"].get(str(each), 0)) for each in (0, 1)] == pages


def bytes_read(seen, tier):
    return int(seen.status["experts"]["traffic"][f"{tier}_bytes"])


@pytest.fixture(scope="module")
def without_cold_node(guest):
    return serve(guest, "--cold-node off", "taskset 1")


def test_without_a_cold_node_the_tail_stays_in_the_file(without_cold_node):
    assert_pool_lies_on(without_cold_node, 0, "hot", 0)
    assert bytes_read(without_cold_node, "file") > 0 == bytes_read(without_cold_node, "cold")


def test_each_worker_and_its_hot_pool_are_on_its_node(guest):
    guest.run("echo 3 >/proc/sys/vm/drop_caches")
    guest.run("numactl -m 1 dd if=/model.gguf of=/dev/null bs=1M count=400")
    seen = serve(guest, "--ranks 2 --ram-mib 400 --cold-node auto")
    for rank in (0, 1):
        assert seen.workers[rank].cpus == {str(rank)}
        assert_pool_lies_on(seen, rank, "hot", rank)
    assert "--cold-node auto does nothing, since every NUMA node has a rank" in seen.log


@pytest.mark.parametrize(
    "options, prefix, note",
    [
        ("--cold-node 1", "", "numa_balancing=0"),
        ("--cold-node auto", "numactl --physcpubind=0 --interleave=all", "policy, interleave:0-1"),
        ("--cold-node 1", "numactl --membind=0", "blanket memory policy, bind:0"),
    ],
)
def test_cold_pages_are_on_the_other_node(guest, without_cold_node, options, prefix, note):
    seen = serve(guest, options, prefix)
    assert seen.workers[0].cpus == {"0"}
    assert_pool_lies_on(seen, 0, "hot", 0)
    assert_pool_lies_on(seen, 0, "cold", 1)
    assert bytes_read(seen, "cold") > 0 == bytes_read(seen, "file")
    assert seen.choices == without_cold_node.choices and note in seen.log


def test_idle_conversations_are_on_the_cold_node(guest, without_cold_node):
    prompts = [REQUEST["prompt"], [200] * 240]  # The second takes all of the KV cache.
    seen = serve(guest, "--cold-node 1 --conversation-cache-mib 4", earlier_prompts=prompts)
    (pool,) = (pool for pool in seen.status["pools"] if pool["name"] == "conversations")
    assert int(pool["pages"]["1"]) > 0 == int(pool["pages"].get("0", 0))
    assert seen.choices == without_cold_node.choices


def test_what_a_full_cold_node_cannot_take_stays_in_the_file(guest, without_cold_node):
    guest.run(
        "echo 3 >/proc/sys/vm/drop_caches; mkdir /full; mount -t tmpfs -o mpol=bind:1 none /full"
    )
    free_kib = int(guest.run("grep MemFree /sys/devices/system/node/node1/meminfo").split()[-2])
    guest.run(f"fallocate -l {(free_kib - 140_000) * 1024} /full/ballast")
    try:
        seen = serve(guest, "--cold-node 1")
    finally:
        guest.run("umount /full")
    assert_pool_lies_on(seen, 0, "cold", 1)
    assert bytes_read(seen, "cold") > 0 and bytes_read(seen, "file") > 0
    assert seen.choices == without_cold_node.choices


def test_a_cpuset_that_forbids_the_cold_node_is_named(guest):
    guest.run(
        "cd /sys/fs/cgroup; echo +cpuset >cgroup.subtree_control; mkdir one; cd one; "
        "echo 0 >cpuset.mems; echo 0 >cpuset.cpus"
    )
    confined = f"sh -c 'echo $$ >cgroup.procs; exec yoke plan {MODEL} --cold-node %s'"
    assert "AllowedMemoryNodes=, --cpuset-mems) forbids" in guest.run(confined % 1, status=1)
    assert "auto does nothing, since a cpuset" in guest.run(confined % "auto")
