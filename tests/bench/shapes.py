"""The settings and tensors of the models that make_model.py imitates.

Blocks add little to the residual, so that a token's topic lasts to the head. In a loud model the
mixers add enough for a mistake in them to show in the logits.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from gguf_writer import BF16, F32, I32, IQ3_XXS, IQ4_NL, MXFP4, Q4_K, Q6_K, Q8_0, Tensor, Value
from synthetic_weights import embedding_and_head, first_half, matrix, rng, router, vector


@dataclass
class Options:
    layers: int
    vocabulary: int
    loud: bool
    table_rows: int  # For each head of an n-gram table.
    draft_head: bool = False
    experts: int = 512  # Of Flash-Next.

    def blocks(self) -> int:
        return self.layers + self.draft_head


def experts(block: str, hidden: int, width: int, count: int, up: int, down: int) -> list[Tensor]:
    return [
        matrix(block + "ffn_gate_exps", (hidden, width, count), up),
        matrix(block + "ffn_up_exps", (hidden, width, count), up),
        matrix(block + "ffn_down_exps", (width, hidden, count), down, 0.277),
    ]


def shared_expert(block: str, hidden: int, width: int, up: int) -> list[Tensor]:
    return [
        matrix(block + "ffn_gate_shexp", (hidden, width), up),
        matrix(block + "ffn_up_shexp", (hidden, width), up),
        matrix(block + "ffn_down_shexp", (width, hidden), Q8_0, 0.064),
    ]


def usual_settings(
    hidden: int, heads: tuple[int, int, int], routing: tuple[int, int, int]
) -> dict[str, Value]:
    return {
        "context_length": 262144,
        "embedding_length": hidden,
        "attention.head_count": heads[0],
        "attention.head_count_kv": heads[1],
        "attention.key_length": heads[2],
        "attention.value_length": heads[2],
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e7,
        "expert_used_count": routing[0],
        "expert_count": routing[1],
        "expert_feed_forward_length": routing[2],
    }


def qwen3_settings(_: Options) -> dict[str, Value]:
    return usual_settings(2048, (32, 4, 128), (8, 128, 768)) | {"feed_forward_length": 6144}


def qwen3_tensors(options: Options) -> Iterator[Tensor]:
    hidden = 2048
    yield from embedding_and_head(hidden, options.vocabulary, Q6_K, options.loud)
    yield vector("output_norm", hidden)
    for layer in range(options.layers):
        block, wide = f"blk.{layer}.", Q6_K if layer % 2 == 0 else Q4_K
        yield vector(block + "attn_norm", hidden)
        yield matrix(block + "attn_q", (hidden, 4096), Q4_K)
        yield matrix(block + "attn_k", (hidden, 512), Q4_K)
        yield matrix(block + "attn_v", (hidden, 512), wide)
        yield vector(block + "attn_q_norm", 128)
        yield vector(block + "attn_k_norm", 128)
        yield matrix(block + "attn_output", (4096, hidden), Q4_K, 4 if options.loud else 0.064)
        yield vector(block + "ffn_norm", hidden)
        yield router(block + "ffn_gate_inp", hidden, 128)
        yield from experts(block, hidden, 768, 128, Q4_K, wide)


def attends(layer: int, options: Options) -> bool:
    return layer % 4 == 3 or layer == options.layers


def hybrid_settings(shared_width: int, value_heads: int) -> dict[str, Value]:
    return {
        "expert_shared_feed_forward_length": shared_width,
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


def qwen36_settings(_: Options) -> dict[str, Value]:
    return usual_settings(2048, (16, 2, 256), (8, 256, 512)) | hybrid_settings(512, 32)


def qwen36_tensors(options: Options) -> Iterator[Tensor]:
    hidden = 2048
    yield from embedding_and_head(hidden, options.vocabulary, Q6_K, options.loud)
    yield vector("output_norm", hidden)
    for layer in range(options.blocks()):
        block = f"blk.{layer}."
        yield from (vector(block + name, hidden) for name in ("attn_norm", "post_attention_norm"))
        if attends(layer, options):
            rows = {"attn_q": 8192, "attn_k": 512, "attn_v": 512}
            output, loud_gain = "attn_output", 8.0
            yield from (vector(f"{block}attn_{name}_norm", 256) for name in "qk")
        else:
            rows = {"attn_qkv": 8192, "attn_gate": 4096, "ssm_alpha": 32, "ssm_beta": 32}
            output, loud_gain = "ssm_out", 0.5
            yield from delta_net_constants(block, 32)
        yield from (matrix(block + name, (hidden, count), Q8_0) for name, count in rows.items())
        yield matrix(block + output, (4096, hidden), Q8_0, loud_gain if options.loud else 0.064)
        yield router(block + "ffn_gate_inp", hidden, 256, BF16)
        yield matrix(block + "ffn_gate_inp_shexp", (hidden,), BF16)
        yield from experts(block, hidden, 512, 256, Q4_K, Q4_K)
        yield from shared_expert(block, hidden, 512, Q8_0)
    if options.draft_head:
        block = f"blk.{options.layers}.nextn."
        yield from (vector(f"{block}{name}norm", hidden) for name in ("e", "h", "shared_head_"))
        yield first_half(block + "eh_proj", hidden)


def flash_next_settings(options: Options) -> dict[str, Value]:
    sizes = options.table_rows - np.arange(16)
    return usual_settings(2560, (24, 2, 256), (10, options.experts, 640)) | {
        **hybrid_settings(640, 48),
        "hyper_connection.count": 4,
        "hyper_connection.low_rank": 320,
        "attention.indexer.head_count": 4,
        "attention.indexer.key_length": 128,
        "attention.indexer.top_k": 2048,
        "attention.compress_ratios": [4 * attends(i, options) for i in range(options.blocks())],
        "embedding_length_per_layer_input": 160,
        "ple.layers": [1],
        "ple.ngram_size": 3,
        "ple.heads_per_ngram": 8,
        "ple.conv_kernel": 4,
        "ple.eos_token_id": 256,
        "ple.layer_multipliers": np.array([23703573157769, 20109073645365, 8052911324071]),
        "ple.head_offsets": options.table_rows * np.arange(16),
        "ple.head_vocab_sizes": sizes,
    }


def flash_next_tensors(options: Options) -> Iterator[Tensor]:
    hidden, streams = 2560, 4 * 2560

    def link(prefix: str, down: str, rows: int) -> list[Tensor]:
        return [
            vector(prefix + "norm", streams, 2),  # The gates halve it.
            matrix(prefix + down, (streams, rows), Q8_0),
            matrix(prefix + "up", (320, streams), Q8_0),
        ]

    yield from embedding_and_head(hidden, options.vocabulary, Q6_K, options.loud)
    yield from link("output_hc_", "down", 320)
    yield matrix("per_layer_token_embd", (160, 16 * options.table_rows), IQ4_NL, 160**0.5)
    yield matrix("blk.1.ple_key", (hidden, streams), Q6_K)
    yield matrix("blk.1.ple_value", (hidden, hidden), Q6_K, 0.5 if options.loud else 0.064)
    yield matrix("blk.1.ple_conv1d", (4, streams), F32, 0.5 if options.loud else 0.064)
    yield from (vector(f"blk.1.ple_norm_{name}", streams) for name in ("key", "query", "conv"))
    for layer in range(options.blocks()):
        block = f"blk.{layer}."
        yield from link(block + "hc_attn_", "down_inject", 324)
        if attends(layer, options):
            yield matrix(block + "attn_q", (hidden, 2 * 6144), Q6_K)
            yield matrix(block + "attn_k", (hidden, 512), Q6_K)
            yield matrix(block + "attn_v", (hidden, 512), Q6_K)
            yield matrix(block + "attn_output", (6144, hidden), Q6_K, 8 if options.loud else 0.064)
            yield matrix(block + "indexer.q_proj", (hidden, 512), BF16)
            yield matrix(block + "indexer.k_proj", (hidden, 128), BF16)
            yield from (vector(f"{block}attn_{name}_norm", 256) for name in "qk")
            yield from (vector(f"{block}indexer.{name}_norm", 128) for name in "qk")
        else:
            yield matrix(block + "attn_qkv_gate", (hidden, 10240 + 6144), Q6_K)
            yield matrix(block + "ssm_beta_alpha", (hidden, 96), Q8_0)
            yield from delta_net_constants(block, 48)
            yield matrix(block + "ssm_out", (6144, hidden), Q6_K, 0.5 if options.loud else 0.064)
        yield from link(block + "hc_ffn_", "down_inject", 324)
        yield router(block + "ffn_gate_inp", hidden, options.experts)
        yield from experts(block, hidden, 640, options.experts, IQ3_XXS, IQ4_NL)
        yield matrix(block + "ffn_gate_inp_shexp", (hidden,), F32)
        yield from shared_expert(block, hidden, 640, Q6_K)
    if options.draft_head:
        block = f"blk.{options.layers}.nextn."
        yield from (vector(block + "enorm", hidden), vector(block + "hnorm", streams))
        yield first_half(block + "eh_proj", hidden)
        yield from link(block + "hc_head_", "down", 320)


def deepseek_ratio(layer: int) -> int:
    return 0 if layer < 2 else (4, 128)[layer % 2]


def deepseek_settings(options: Options) -> dict[str, Value]:
    return usual_settings(4096, (64, 1, 512), (6, 256, 2048)) | {
        "context_length": 1048576,
        "rope.freq_base": 1e4,
        "rope.dimension_count": 64,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 16.0,
        "rope.scaling.original_context_length": 65536,
        "rope.scaling.yarn_beta_fast": 32.0,
        "rope.scaling.yarn_beta_slow": 1.0,
        "attention.q_lora_rank": 1024,
        "attention.sliding_window": 128,
        "attention.output_group_count": 8,
        "attention.output_lora_rank": 1024,
        "attention.compress_ratios": [deepseek_ratio(i) for i in range(options.layers)] + [0],
        "attention.compress_rope_freq_base": 1.6e5,
        "attention.indexer.head_count": 64,
        "attention.indexer.key_length": 128,
        "attention.indexer.top_k": 512,
        "expert_shared_count": 1,
        "expert_gating_func": 4,
        "expert_weights_scale": 1.5,
        "expert_weights_norm": True,
        "swiglu_clamp_exp": [10.0] * options.layers,
        "swiglu_clamp_shexp": [10.0] * options.layers,
        "hash_layer_count": 3,
        "hyper_connection.count": 4,
        "hyper_connection.sinkhorn_iterations": 20,
        "hyper_connection.epsilon": 1e-6,
    }


def deepseek_tensors(options: Options) -> Iterator[Tensor]:
    hidden = 4096

    def link(prefix: str, mixes: int, scales: int) -> list[Tensor]:
        return [
            matrix(prefix + "fn", (4 * hidden, mixes), F32, 0.5),
            vector(prefix + "base", mixes, 0),
            vector(prefix + "scale", scales),
        ]

    def compressor(prefix: str, ratio: int, width: int) -> list[Tensor]:
        projected = 2 * width if ratio == 4 else width
        return [
            matrix(prefix + "kv", (hidden, projected), BF16),
            matrix(prefix + "gate", (hidden, projected), BF16),
            matrix(prefix + "ape", (projected, ratio), F32, projected**0.5),
            vector(prefix + "norm", width),
        ]

    def token_experts() -> list[np.ndarray]:
        chances = rng.random((options.vocabulary, 256), np.float32)
        return [np.argpartition(chances, 6)[:, :6].astype(np.int32)]

    yield from embedding_and_head(hidden, options.vocabulary, BF16, options.loud)
    yield from link("output_hc_", 4, 1)
    yield vector("output_norm", hidden)
    for layer in range(options.layers):
        block, ratio = f"blk.{layer}.", deepseek_ratio(layer)
        yield from link(block + "hc_attn_", 24, 3)
        yield vector(block + "attn_norm", hidden)
        yield matrix(block + "attn_q_a", (hidden, 1024), Q8_0)
        yield vector(block + "attn_q_a_norm", 1024)
        yield matrix(block + "attn_q_b", (1024, 64 * 512), Q8_0)
        yield matrix(block + "attn_kv", (hidden, 512), Q8_0)
        yield vector(block + "attn_kv_a_norm", 512)
        yield vector(block + "attn_sinks", 64, 3)
        yield matrix(block + "attn_output_a", (4096, 8192), Q8_0)
        yield matrix(block + "attn_output_b", (8192, hidden), Q8_0, 2 if options.loud else 0.064)
        if ratio > 0:
            yield from compressor(block + "attn_compressor_", ratio, 512)
        if ratio == 4:
            yield from compressor(block + "indexer_compressor_", ratio, 128)
            yield matrix(block + "indexer.attn_q_b", (1024, 64 * 128), Q8_0)
            yield matrix(block + "indexer.proj", (hidden, 64), BF16)
        yield from link(block + "hc_ffn_", 24, 3)
        yield vector(block + "ffn_norm", hidden)
        yield router(block + "ffn_gate_inp", hidden, 256, BF16)
        if layer < 3:
            yield Tensor(
                block + "ffn_gate_tid2eid.weight", (6, options.vocabulary), I32, token_experts
            )
        else:
            yield vector(block + "exp_probs_b", 256, 0, ".bias")
        yield from experts(block, hidden, 2048, 256, MXFP4, MXFP4)
        yield from shared_expert(block, hidden, 2048, Q8_0)


@dataclass
class Shape:
    architecture: str
    splitting: str
    layers: int
    vocabulary: int
    settings: Callable[[Options], dict[str, Value]]
    tensors: Callable[[Options], Iterator[Tensor]]


SHAPES = {
    "qwen3-30b": Shape("qwen3moe", "qwen2", 48, 151936, qwen3_settings, qwen3_tensors),
    "qwen3.6-35b": Shape("qwen35moe", "qwen35", 40, 248320, qwen36_settings, qwen36_tensors),
    "flash-next": Shape("qwen4exp", "qwen35", 48, 248320, flash_next_settings, flash_next_tensors),
    "deepseek-v4": Shape("deepseek4", "joyai-llm", 43, 129280, deepseek_settings, deepseek_tensors),
}
