"""DeepSeek-V4-Flash."""

from collections.abc import Iterator

import numpy as np
from gguf_writer import BF16, F32, I32, MXFP4, Q8_0, Tensor, Value
from synthetic_weights import DEEPSEEK_ROUTING, embedding_and_head, matrix, rng, router, vector

from shapes.common import Options, Shape, experts, hyper_connection, shared_expert, usual_settings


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


def window_attention(block: str, hidden: int, query_rank: int, loud: bool) -> Iterator[Tensor]:
    yield from hyper_connection(block + "hc_attn_", hidden)
    yield vector(block + "attn_norm", hidden)
    yield matrix(block + "attn_q_a", (hidden, query_rank), Q8_0)
    yield vector(block + "attn_q_a_norm", query_rank)
    yield matrix(block + "attn_q_b", (query_rank, 64 * 512), Q8_0)
    yield matrix(block + "attn_kv", (hidden, 512), Q8_0)
    yield vector(block + "attn_kv_a_norm", 512)
    yield vector(block + "attn_sinks", 64, 3)
    yield matrix(block + "attn_output_a", (4096, 8192), Q8_0)
    yield matrix(block + "attn_output_b", (8192, hidden), Q8_0, 2 if loud else 0.064)


def deepseek_tensors(options: Options) -> Iterator[Tensor]:
    hidden = 4096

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
    yield from hyper_connection("output_hc_", hidden, 4, 1)
    yield vector("output_norm", hidden)
    for layer in range(options.layers):
        block, ratio = f"blk.{layer}.", deepseek_ratio(layer)
        yield from window_attention(block, hidden, 1024, options.loud)
        if ratio > 0:
            yield from compressor(block + "attn_compressor_", ratio, 512)
        if ratio == 4:
            yield from compressor(block + "indexer_compressor_", ratio, 128)
            yield matrix(block + "indexer.attn_q_b", (1024, 64 * 128), Q8_0)
            yield matrix(block + "indexer.proj", (hidden, 64), BF16)
        yield from hyper_connection(block + "hc_ffn_", hidden)
        yield vector(block + "ffn_norm", hidden)
        yield router(block + "ffn_gate_inp", hidden, 256, BF16, DEEPSEEK_ROUTING)
        if layer < 3:
            yield Tensor(
                block + "ffn_gate_tid2eid.weight", (6, options.vocabulary), I32, token_experts
            )
        else:
            yield vector(block + "exp_probs_b", 256, 0, ".bias")
        yield from experts(block, hidden, 2048, 256, MXFP4, MXFP4)
        yield from shared_expert(block, hidden, 2048, Q8_0)


DEEPSEEK_V4 = Shape("deepseek4", "joyai-llm", 43, 129280, deepseek_settings, deepseek_tensors)
