"""Qwen3.8-Flash-Next."""

from collections.abc import Iterator

import numpy as np
from gguf_writer import BF16, F32, IQ3_XXS, IQ4_NL, Q6_K, Q8_0, Tensor, Value
from synthetic_weights import (
    FLASH_NEXT_ROUTING,
    embedding_and_head,
    first_half,
    matrix,
    router,
    vector,
)

from shapes.common import Options, Shape, experts, shared_expert, usual_settings
from shapes.qwen35 import delta_net_constants, hybrid_settings


def flash_next_settings(options: Options) -> dict[str, Value]:
    sizes = options.table_rows - np.arange(16)
    return usual_settings(2560, (24, 2, 256), (10, options.experts, 640)) | {
        **hybrid_settings(48),
        "expert_shared_feed_forward_length": 640,
        "hyper_connection.count": 4,
        "hyper_connection.low_rank": 320,
        "attention.indexer.head_count": 4,
        "attention.indexer.key_length": 128,
        "attention.indexer.top_k": 2048,
        "attention.compress_ratios": [4 * options.attends(i) for i in range(options.blocks())],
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
        if options.attends(layer):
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
        yield router(block + "ffn_gate_inp", hidden, options.experts, F32, FLASH_NEXT_ROUTING)
        yield from experts(block, hidden, 640, options.experts, IQ3_XXS, IQ4_NL)
        yield matrix(block + "ffn_gate_inp_shexp", (hidden,), F32)
        yield from shared_expert(block, hidden, 640, Q6_K)
    if options.draft_head:
        block = f"blk.{options.layers}.nextn."
        yield from (vector(block + "enorm", hidden), vector(block + "hnorm", streams))
        yield first_half(block + "eh_proj", hidden)
        yield from link(block + "hc_head_", "down", 320)


FLASH_NEXT = Shape("qwen4exp", "qwen35", 48, 248320, flash_next_settings, flash_next_tensors, True)
