"""Full-size headers whose settings and numbers of tensors are those that users have published."""

import dataclasses
import json

import pytest
from gguf_writer import BF16, F32, Q4_K, Q6_K, Q8_0, write_gguf
from harness import run_yoke
from shapes import SHAPES, Options, experts, shared_expert, usual_settings
from synthetic_weights import matrix, tokenizer, vector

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


def full_size(name):
    shape = SHAPES[name]
    options = Options(shape.layers, shape.vocabulary, loud=False, table_rows=20_000_096)
    return {"block_count": shape.layers} | shape.settings(options), list(shape.tensors(options))


def count_layers(planned):
    return len(planned["ranks"][0]["layers"])


def qwen36_block(block, attends):
    yield from (vector(block + name, 2048) for name in ("attn_norm", "post_attention_norm"))
    if attends:
        rows = {"attn_q": 8192, "attn_k": 512, "attn_v": 512}
        yield from (vector(f"{block}attn_{name}_norm", 256) for name in "qk")
    else:
        rows = {"attn_qkv": 8192, "attn_gate": 4096, "ssm_alpha": 32, "ssm_beta": 32}
        yield matrix(block + "ssm_conv1d", (4, 8192), F32)
        yield vector(block + "ssm_a", 32, -1, "")
        yield vector(block + "ssm_dt", 32, 0, ".bias")
        yield vector(block + "ssm_norm", 128)
    yield from (matrix(block + name, (2048, count), Q8_0) for name, count in rows.items())
    yield matrix(block + ("attn_output" if attends else "ssm_out"), (4096, 2048), Q8_0)
    yield matrix(block + "ffn_gate_inp", (2048, 256), BF16)
    yield matrix(block + "ffn_gate_inp_shexp", (2048,), BF16)
    yield from experts(block, 2048, 512, 256, Q4_K, Q4_K)
    yield from shared_expert(block, 2048, 512, Q8_0)


def test_qwen36_35b_with_its_head(tmp_path):
    settings = usual_settings(2048, (16, 2, 256), (8, 256, 512)) | {
        "block_count": 41,
        "nextn_predict_layers": 1,
        "expert_shared_feed_forward_length": 512,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "full_attention_interval": 4,
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": 16,
        "ssm.time_step_rank": 32,
        "ssm.inner_size": 4096,
    }
    tensors = [matrix(name, (2048, 248320), Q6_K) for name in ("token_embd", "output")]
    tensors += [vector("output_norm", 2048), matrix("blk.40.nextn.eh_proj", (4096, 2048), Q8_0)]
    tensors += [vector(f"blk.40.nextn.{name}norm", 2048) for name in ("e", "h", "shared_head_")]
    for layer in range(41):
        tensors += qwen36_block(f"blk.{layer}.", layer % 4 == 3 or layer == 40)
    assert len(tensors) == 753
    planned = plan(tmp_path, "qwen35moe", settings, tensors, tokenizer(248320, "qwen35"))
    assert (count_layers(planned), planned["draft_head"]) == (40, "built-in")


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
