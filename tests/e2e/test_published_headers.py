"""Full-size headers in the shapes of published models."""

import dataclasses
import json
import math

import pytest
from gguf_writer import F32, Q4_K, Q8_0, Tensor, write_gguf
from harness import run_yoke
from shapes import SHAPES, Options
from shapes.common import experts, shared_expert, usual_settings
from synthetic_weights import tokenizer

ONE_CARD = "\tGPU0\tCPU Affinity\tNUMA Affinity\nGPU0\t X \t0-15\t0\n"
# The rows of the matrices that Flash-Next's other layout joins.
JOINED = {
    "attn_qkv_gate": {"attn_qkv": 10240, "attn_gate": 6144},
    "ssm_beta_alpha": {"ssm_beta": 48, "ssm_alpha": 48},
    "hc_attn_down_inject": {"hc_attn_down": 320, "hc_attn_inject": 4},
    "hc_ffn_down_inject": {"hc_ffn_down": 320, "hc_ffn_inject": 4},
}


def run_plan(folder, architecture, settings, tensors, words):
    metadata = {f"{architecture}.{key}": value for key, value in settings.items()}
    path = folder / "headers.gguf"
    write_gguf(path, {"general.architecture": architecture} | metadata | words, tensors, True)
    machine = ["--topology", "/dev/stdin", "--gpu-mib", 48 * 1024, "--ram-mib", 192 * 1024]
    result = run_yoke("plan", path, "--json", *machine, stdin=ONE_CARD)
    assert result.returncode == 0, result.stderr
    return result


def plan(*model):
    result = run_plan(*model)
    assert "does not know" not in result.stderr
    return json.loads(result.stdout)


def full_size(name, draft_head=False, table_rows=20_000_096):
    shape = SHAPES[name]
    options = Options(shape.layers, shape.vocabulary, False, table_rows, draft_head)
    return {"block_count": options.blocks()} | shape.settings(options), list(shape.tensors(options))


def count_layers(planned):
    return len(planned["ranks"][0]["layers"])


def test_qwen36_35b_with_its_head(tmp_path):
    settings, tensors = full_size("qwen3.6-35b", draft_head=True)
    settings["nextn_predict_layers"] = 1
    assert len(tensors) == 753
    planned = plan(tmp_path, "qwen35moe", settings, tensors, tokenizer(248320, "qwen35"))
    assert (count_layers(planned), planned["draft_head"]) == (40, "built-in")


def test_qwen38_27b_with_its_head(tmp_path):
    settings, tensors = full_size("qwen3.8-27b", draft_head=True)
    settings["nextn_predict_layers"] = 1
    assert round(sum(math.prod(tensor.shape) for tensor in tensors) / 1e9) == 27
    planned = plan(tmp_path, "qwen35", settings, tensors, tokenizer(248320, "qwen35"))
    assert (count_layers(planned), planned["draft_head"]) == (64, "built-in")


def test_an_unknown_setting_is_named(tmp_path):
    settings, tensors = full_size("qwen3-30b")
    settings["attention.novelty"] = 1
    result = run_plan(tmp_path, "qwen3moe", settings, tensors, tokenizer(151936, "qwen2"))
    (warning,) = [line for line in result.stderr.splitlines() if "does not know" in line]
    assert warning.startswith("yoke: warning: ")
    assert warning.endswith(': "qwen3moe.attention.novelty"')


def separate(tensor):
    kind = tensor.name.split(".")[-2]
    return [
        dataclasses.replace(
            tensor, name=tensor.name.replace(kind, part), shape=(tensor.shape[0], rows)
        )
        for part, rows in JOINED.get(kind, {}).items()
    ] or [tensor]


@pytest.mark.parametrize(
    "sections, splitting", [([11, 11, 10, 0], "qwen35"), ([11, 11, 10], "qwen2")]
)
def test_flash_next_with_separate_tensors(tmp_path, sections, splitting):
    settings, joined = full_size("flash-next")
    settings |= {
        "rope.dimension_sections": sections,
        "ple.eos_token_id": 248044,
        "ple.image_token_id": 248056,
    }
    tensors = [part for tensor in joined for part in separate(tensor)]
    assert len(tensors) == 1224
    planned = plan(tmp_path, "qwen4exp", settings, tensors, tokenizer(248320, splitting))
    assert count_layers(planned) == 48


@pytest.mark.parametrize("spare_ratios", [0, 2])
def test_deepseek_that_announces_a_head_and_lacks_it(tmp_path, spare_ratios):
    settings, tensors = full_size("deepseek-v4")
    settings |= {"nextn_predict_layers": 1, "vocab_size": 129280}
    settings["attention.compress_ratios"] += [0] * spare_ratios
    del settings["swiglu_clamp_shexp"]
    planned = plan(tmp_path, "deepseek4", settings, tensors, tokenizer(129280, "joyai-llm"))
    assert (count_layers(planned), planned["draft_head"]) == (43, "")


def test_deepseek_v41_flash(tmp_path):
    settings, tensors = full_size("deepseek-v4.1", table_rows=16_000_476)
    assert settings["attention.kv_source_layers"] == [2, 8, 14, 20]
    assert settings["attention.indexer.source_layers"] == [2, 8, 14, 20, 24, 28, 32, 36]
    planned = plan(tmp_path, "deepseek41", settings, tensors, tokenizer(129280, "joyai-llm"))
    (rank,) = planned["ranks"]
    assert count_layers(planned) == 40
    # Only the four sources have pages: for 64 tokens, 160 entries with index keys, in float16.
    assert int(rank["memory"]["kv_bytes"]) == planned["kv_pages"] * 160 * (512 + 128) * 2


def test_glm_53_flash_with_its_head(tmp_path):
    settings, tensors = full_size("glm-5.3-flash", draft_head=True)
    settings["nextn_predict_layers"] = 1
    assert round(sum(math.prod(tensor.shape) for tensor in tensors) / 1e10) == 32
    planned = plan(tmp_path, "glm5-next", settings, tensors, tokenizer(154880, "glm4"))
    assert count_layers(planned) == 45


def header(name, *shape, kind=F32):
    return Tensor(name, shape, kind, list)


def biased_attention(hidden, queries, keys, vocabulary, layers):
    """All of such a model but its feed-forward blocks."""
    for name in ("token_embd", "output"):
        yield header(f"{name}.weight", hidden, vocabulary, kind=Q8_0)
    yield header("output_norm.weight", hidden)
    for block in (f"blk.{layer}." for layer in range(layers)):
        for name, rows in (("attn_q", queries), ("attn_k", keys), ("attn_v", keys)):
            yield header(f"{block}{name}.weight", hidden, rows, kind=Q8_0)
            yield header(f"{block}{name}.bias", rows)
        yield header(block + "attn_output.weight", queries, hidden, kind=Q8_0)
        for name in ("attn_norm", "post_attention_norm"):
            yield header(f"{block}{name}.weight", hidden)


def test_glm_45_air_offloads_the_experts_after_its_dense_layer(tmp_path):
    settings = usual_settings(4096, (96, 8, 128), (8, 128, 1408)) | {
        "block_count": 46,
        "feed_forward_length": 10944,
        "leading_dense_block_count": 1,
        "expert_shared_count": 1,
        "expert_gating_func": 2,
        "expert_group_count": 1,
        "expert_group_used_count": 1,
        "rope.dimension_count": 64,
    }
    tensors = list(biased_attention(4096, 96 * 128, 8 * 128, 151552, 46))
    tensors += [header(f"blk.0.ffn_{n}.weight", 4096, 10944, kind=Q4_K) for n in ("gate", "up")]
    tensors += [header("blk.0.ffn_down.weight", 10944, 4096, kind=Q8_0)]
    for block in (f"blk.{layer}." for layer in range(1, 46)):
        tensors += experts(block, 4096, 1408, 128, Q4_K, Q8_0)
        tensors += shared_expert(block, 4096, 1408, Q4_K)
        tensors += [header(block + "ffn_gate_inp.weight", 4096, 128)]
        tensors += [header(block + "exp_probs_b.bias", 128)]
    (rank,) = plan(tmp_path, "glm4moe", settings, tensors, tokenizer(151552, "glm4"))["ranks"]
    shards = [(each["dense_columns"]["end"], each["experts"]["end"]) for each in rank["layers"]]
    assert shards == [(10944, 0)] + 45 * [(1408, 128)]
    assert int(rank["tiers"]["hot_bytes"]) > 0


def test_gpt_oss_120b(tmp_path):
    settings, tensors = full_size("gpt-oss-120b")
    assert len(tensors) == 687
    planned = plan(tmp_path, "gpt-oss", settings, tensors, tokenizer(201088, "gpt-4o"))
    (rank,) = planned["ranks"]
    assert count_layers(planned) == 36 and int(rank["tiers"]["hot_bytes"]) > 0
    # Only the 18 layers of full attention have pages, each of 64 tokens in float16.
    assert int(rank["memory"]["kv_bytes"]) == planned["kv_pages"] * 64 * 18 * (2 * 8 * 64 * 2)
