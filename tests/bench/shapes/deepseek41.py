"""DeepSeek-V4.1-Flash. With fewer layers than its 40, each run of like layers is shorter."""

from collections.abc import Iterator

import numpy as np
from gguf_writer import BF16, F32, MXFP4, Q8_0, Tensor, Value
from synthetic_weights import embedding_and_head, matrix, router, vector

from shapes.common import Options, Shape, experts, hyper_connection, shared_expert
from shapes.deepseek import deepseek_settings, window_attention

HIDDEN, QUERY_RANK, EXPERTS, EXPERT_WIDTH, NGRAM_HEADS = 5120, 1280, 384, 2304, 24


class Layout:
    def __init__(self, layers: int):
        self.half = layers // 2
        first = min(2, self.half - 1)
        self.ratios = [0] * first + [2] * (self.half - first) + [1] * (layers - self.half)
        self.sources = [*range(first, self.half, 6), self.half]
        self.indexers = self.sources[:-1] + list(range(self.half, layers, min(4, self.half // 2)))
        self.engrams = [layer for layer in (1, 14) if layer < layers]


def settings(options: Options) -> dict[str, Value]:
    layout = Layout(options.layers)
    heads = np.arange(NGRAM_HEADS * len(layout.engrams))
    return deepseek_settings(options) | {
        "embedding_length": HIDDEN,
        "attention.layer_norm_rms_epsilon": 1e-20,
        "attention.q_lora_rank": QUERY_RANK,
        "attention.compress_ratios": layout.ratios,
        "attention.kv_source_layers": layout.sources,
        "attention.indexer.head_count": 32,
        "attention.indexer.source_layers": layout.indexers,
        "attention.indexer.candidate_source_layer": np.int32(layout.half),
        # A loud model's candidates count from 2,048 tokens on, and the real one's from 16,384.
        "attention.indexer.candidate_top_k_blocks": 256 if options.loud else 2048,
        "attention.indexer.candidate_block_size": 8,
        "expert_count": min(options.experts, EXPERTS),
        "expert_feed_forward_length": EXPERT_WIDTH,
        "hash_layer_count": 0,
        "embedding_length_per_layer_input": 256,
        "ple.layers": layout.engrams,
        "ple.ngram_size": 4,
        "ple.heads_per_ngram": 8,
        "ple.layer_multipliers": 7919**3 * (2 * np.arange(4 * len(layout.engrams)) + 1) + 2,
        "ple.head_offsets": options.table_rows * heads,
        "ple.head_vocab_sizes": options.table_rows - heads,
        "engram.pad_token_id": 256,
        "engram.token_map": list(range(options.vocabulary)),
    }


def tensors(options: Options) -> Iterator[Tensor]:
    layout, count = Layout(options.layers), min(options.experts, EXPERTS)
    table_rows = NGRAM_HEADS * len(layout.engrams) * options.table_rows
    yield from embedding_and_head(HIDDEN, options.vocabulary, BF16, options.loud)
    yield vector("output_norm", HIDDEN)
    yield matrix("per_layer_token_embd", (256, table_rows), Q8_0, 16)
    for layer, ratio in enumerate(layout.ratios):
        block = f"blk.{layer}."
        if layer in layout.engrams:
            gain = 0.5 if options.loud else 0.064
            yield matrix(block + "engram_kv", (NGRAM_HEADS * 256, 5 * HIDDEN), Q8_0, gain)
            yield matrix(block + "engram_gate", (HIDDEN, 4), F32, HIDDEN**0.5)
        yield from window_attention(block, HIDDEN, QUERY_RANK, options.loud)
        if layer in layout.sources:
            for part in ("kv", "gate")[:ratio]:
                yield matrix(f"{block}attn_compressor_{part}", (HIDDEN, 512), BF16)
            yield vector(block + "attn_compressor_norm", 512)
            yield matrix(block + "indexer.attn_k", (512, 128), BF16)
            yield vector(block + "indexer.k_norm", 128)
        if layer in layout.indexers:
            yield matrix(block + "indexer.attn_q_b", (QUERY_RANK, 32 * 128), Q8_0)
            yield matrix(block + "indexer.proj", (HIDDEN, 32), BF16)
        yield from hyper_connection(block + "hc_ffn_", HIDDEN)
        yield vector(block + "ffn_norm", HIDDEN)
        yield router(block + "ffn_gate_inp", HIDDEN, count)
        yield vector(block + "exp_probs_b", count, 0, ".bias")
        yield from experts(block, HIDDEN, EXPERT_WIDTH, count, MXFP4, MXFP4)
        yield from shared_expert(block, HIDDEN, EXPERT_WIDTH, Q8_0)


DEEPSEEK_V41 = Shape("deepseek41", "joyai-llm", 40, 129280, settings, tensors)
