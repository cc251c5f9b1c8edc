"""Qwen3.6-35B-A3B, and the dense Qwen3.8-27B."""

from collections.abc import Iterator

from gguf_writer import BF16, F32, Q4_K, Q6_K, Q8_0, Tensor, Value
from synthetic_weights import embedding_and_head, matrix, router, vector

from shapes.common import Options, Shape, draft_head, experts, shared_expert, usual_settings


def hybrid_settings(value_heads: int) -> dict[str, Value]:
    return {
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "full_attention_interval": 4,
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": 16,
        "ssm.time_step_rank": value_heads,
        "ssm.inner_size": 128 * value_heads,
    }


def delta_net_constants(block: str, value_heads: int) -> list[Tensor]:
    return [
        matrix(block + "ssm_conv1d", (4, 128 * (2 * 16 + value_heads)), F32),
        vector(block + "ssm_a", value_heads, -0.02, ""),
        vector(block + "ssm_dt", value_heads, 0, ".bias"),
        vector(block + "ssm_norm", 128),
    ]


def mixer(
    layer: int, options: Options, sizes: tuple[int, int, int], kinds: tuple[int, int]
) -> Iterator[Tensor]:
    """With both of the layer's norms. `sizes` are the hidden width, the heads and the KV heads, and
    a delta net has twice as many value heads. Of `kinds`, matrices with values take the second."""
    block = f"blk.{layer}."
    hidden, heads, kv_heads = sizes
    inner = 256 * heads
    yield from (vector(block + name, hidden) for name in ("attn_norm", "post_attention_norm"))
    if options.attends(layer):
        rows = {"attn_q": 2 * inner, "attn_k": 256 * kv_heads, "attn_v": 256 * kv_heads}
        output, loud_gain = "attn_output", 8.0
        yield from (vector(f"{block}attn_{name}_norm", 256) for name in "qk")
    else:
        rows = {"attn_qkv": 4096 + inner, "attn_gate": inner}
        rows |= {"ssm_alpha": 2 * heads, "ssm_beta": 2 * heads}
        output, loud_gain = "ssm_out", 0.5
        yield from delta_net_constants(block, 2 * heads)
    for name, count in rows.items():
        yield matrix(block + name, (hidden, count), kinds[name.endswith("v")])
    yield matrix(block + output, (inner, hidden), kinds[0], loud_gain if options.loud else 0.064)


def qwen36_settings(_: Options) -> dict[str, Value]:
    settings = usual_settings(2048, (16, 2, 256), (8, 256, 512)) | hybrid_settings(32)
    return settings | {"expert_shared_feed_forward_length": 512}


def qwen36_tensors(options: Options) -> Iterator[Tensor]:
    hidden = 2048
    yield from embedding_and_head(hidden, options.vocabulary, Q6_K, options.loud)
    yield vector("output_norm", hidden)
    for layer in range(options.blocks()):
        block = f"blk.{layer}."
        yield from mixer(layer, options, (hidden, 16, 2), (Q8_0, Q8_0))
        yield router(block + "ffn_gate_inp", hidden, 256, BF16)
        yield matrix(block + "ffn_gate_inp_shexp", (hidden,), BF16)
        yield from experts(block, hidden, 512, 256, Q4_K, Q4_K)
        yield from shared_expert(block, hidden, 512, Q8_0)
    yield from draft_head(options, hidden)


def qwen38_settings(_: Options) -> dict[str, Value]:
    return usual_settings(5120, (24, 4, 256)) | hybrid_settings(48) | {"feed_forward_length": 17408}


def qwen38_tensors(options: Options) -> Iterator[Tensor]:
    hidden, width = 5120, 17408
    yield from embedding_and_head(hidden, options.vocabulary, Q6_K, options.loud)
    yield vector("output_norm", hidden)
    for layer in range(options.blocks()):
        block, wide = f"blk.{layer}.", Q6_K if layer % 2 == 1 else Q4_K
        yield from mixer(layer, options, (hidden, 24, 4), (Q4_K, wide))
        yield from (matrix(f"{block}ffn_{name}", (hidden, width), Q4_K) for name in ("gate", "up"))
        yield matrix(block + "ffn_down", (width, hidden), wide, 0.064)
    yield from draft_head(options, hidden)


QWEN36_35B = Shape("qwen35moe", "qwen35", 40, 248320, qwen36_settings, qwen36_tensors, True)
QWEN38_27B = Shape("qwen35", "qwen35", 64, 248320, qwen38_settings, qwen38_tensors, True)
