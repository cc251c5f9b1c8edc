"""/metrics, read with Prometheus's own parser, and `yoke bench`."""

import os
import re
import signal

import pytest
from harness import CPU, TINY, Server, run_yoke, send, wait_until

parser = pytest.importorskip("prometheus_client.parser")


def scrape(server):
    """Each sample's value, by its name and the values of its labels in the order of their names."""
    reply = server.request("GET", "/metrics")
    assert reply.headers["Content-Type"].startswith("text/plain; version=0.0.4")
    families = list(parser.text_string_to_metric_families(reply.text))
    assert len({family.name for family in families}) == len(families)
    assert all(family.documentation for family in families)
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in families
        for sample in family.samples
    }


def test_the_figures_follow_the_work(tmp_path):
    name = 'a"b\\c} 1'
    (tmp_path / f"{name}.gguf").symlink_to(TINY)
    with Server(tmp_path / f"{name}.gguf", *CPU, "--ranks", 2, "--expert-cache-slots", 8) as server:
        for _ in range(2):
            server.complete(prompt=list(range(100)), max_tokens=10, ignore_eos=True)
        assert server.post({"prompt": [-1]}).status_code == 400
        figures, status = scrape(server), server.status()
        expected = {
            ("yoke_info", name, status["version"]): 1,
            ("yoke_state", "ready"): 1,
            ("yoke_state", "recovering"): 0,
            ("yoke_requests_total", "finished"): 2,
            ("yoke_requests_total", "refused"): 1,
            ("yoke_generated_tokens_total",): 20,
            ("yoke_prompt_tokens_total", "computed"): 101,
            ("yoke_prompt_tokens_total", "cached"): 99,
            ("yoke_prompt_hit_ratio",): 99 / 200,
            ("yoke_first_token_seconds_count",): 2,
            ("yoke_next_token_seconds_count",): 18,
            ("yoke_request_seconds_bucket", "+Inf"): 2,
            ("yoke_queued_requests",): 0,
            ("yoke_restarts_total",): 0,
            ("yoke_expert_hit_ratio",): status["experts"]["hit_rate"],
            ("yoke_locked_bytes", "1"): 0,
            ("yoke_reserved_bytes", "cpu", "1", "kv"): int(
                status["plan"]["ranks"][1]["memory"]["kv_bytes"]
            ),
        }
        for tier in ("vram", "hot", "cold", "file"):
            read = int(status["experts"]["traffic"][f"{tier}_bytes"])
            expected["yoke_expert_read_bytes_total", tier] = read
        for pool in status["pools"]:
            for node, pages in pool["pages"].items():
                labels = node, pool["name"], str(pool["rank"])
                expected["yoke_pool_resident_bytes", *labels] = 4096 * int(pages)
        assert {key: figures[key] for key in expected} == pytest.approx(expected)
        assert any(key[0] == "yoke_pool_resident_bytes" for key in expected)
        assert 0 < figures["yoke_expert_hit_ratio",] < 1
        assert 0 < figures["yoke_first_token_seconds_sum",] < figures["yoke_request_seconds_sum",]

        with send(server, {"prompt": [1], "max_tokens": 8000, "ignore_eos": True}):
            wait_until(lambda: scrape(server)["yoke_running_requests",] == 1)
            os.kill(server.workers()[0], signal.SIGKILL)
            wait_until(lambda: scrape(server)["yoke_restarts_total",] == 1)
        wait_until(lambda: scrape(server)["yoke_requests_total", "cancelled"] == 1)
        assert scrape(server)["yoke_generated_tokens_total",] >= 20


def test_bench():
    cases = ["--prefill", "64,4096", "--depth", 100, "--streams", 3, "--tokens", 16]
    result = run_yoke("bench", TINY, *CPU, "--context", 256, *cases)
    assert result.returncode == 0, result.stderr
    assert "    model: qwen3moe\n" in result.stdout and "    processor: " in result.stdout
    rows = re.findall(r"^\| `(\w+)` \| ([\d.]+) \| ([\d.]+) \| ([\d.]+) \|$", result.stdout, re.M)
    assert [row[0] for row in rows] == ["decode", "prefill_64", "decode_at_100", "streams_3"]
    assert all(0 < float(least) <= float(median) <= float(most) for _, median, least, most in rows)
    assert "| `prefill_4096` | needs --context 4097 |" in result.stdout
    assert "--streams: 0 is not supported" in run_yoke("bench", TINY, "--streams", 0).stderr
