#!/usr/bin/env python3
"""Writes reference/deepseek41.gguf, with the keys and tensors of llama.cpp's converter."""

from typing import Any

import gguf
import numpy as np
from blocks import DATA, STREAMS

VOCABULARY, HIDDEN, HEADS, HEAD_DIM, RANK, GROUPS = 512, 64, 4, 128, 32, 4
EXPERTS, EXPERT_WIDTH, INDEX_HEADS, INDEX_DIM = 8, 32, 8, 64
RATIOS, KV_SOURCES, INDEXERS, CANDIDATE_SOURCE = [0, 2, 2, 2, 1, 1, 1], [1, 4], [1, 3, 4, 6], 4
TOP_K, CANDIDATES, CANDIDATE_BLOCK = 8, 5, 4
ENGRAM_LAYERS, LONGEST_NGRAM, NGRAM_HEADS, ENGRAM_DIM, PAD_TOKEN = [1, 5], 4, 2, 32, 2
BUCKETS = [53, 59, 61, 67, 71, 73, 79, 83, 89, 97, 101, 103]
MERGED_VOCABULARY = 400

rng = np.random.default_rng(41)
TOKEN_MAP = rng.integers(MERGED_VOCABULARY, size=VOCABULARY)
MULTIPLIERS = rng.integers(2**62 // MERGED_VOCABULARY, size=(2, LONGEST_NGRAM)) * 2 + 1
OFFSETS = np.cumsum([0, *BUCKETS[:-1]])

# Where it differs from deepseek4.gguf. None drops a setting.
SETTINGS: dict[str, Any] = {
    "block_count": len(RATIOS),
    "embedding_length_out": None,
    "hash_layer_count": 0,
    "attention.head_count": HEADS,
    "attention.q_lora_rank": RANK,
    "attention.layer_norm_rms_epsilon": 1e-20,
    "attention.compress_ratios": [*RATIOS, 0],
    "attention.kv_source_layers": KV_SOURCES,
    "attention.indexer.source_layers": INDEXERS,
    "attention.indexer.candidate_source_layer": np.int32(CANDIDATE_SOURCE),
    "attention.indexer.candidate_top_k_blocks": CANDIDATES,
    "attention.indexer.candidate_block_size": CANDIDATE_BLOCK,
    "expert_count": EXPERTS,
    "expert_used_count": 3,
    "expert_feed_forward_length": EXPERT_WIDTH,
    "swiglu_clamp_exp": [1.5] * len(RATIOS),
    "swiglu_clamp_shexp": [1.5] * len(RATIOS),
    "ple.layers": ENGRAM_LAYERS,
    "ple.ngram_size": LONGEST_NGRAM,
    "ple.heads_per_ngram": NGRAM_HEADS,
    "embedding_length_per_layer_input": ENGRAM_DIM,
    "ple.layer_multipliers": MULTIPLIERS.ravel(),
    "ple.head_offsets": OFFSETS,
    "ple.head_vocab_sizes": np.array(BUCKETS),
    "engram.pad_token_id": PAD_TOKEN,
    "engram.token_map": TOKEN_MAP.tolist(),
}


def floats(*shape: int, spread: float = 1) -> np.ndarray:
    return (spread * rng.standard_normal(shape)).astype(np.float32)


def matrix(*shape: int, gain: float = 1, kind: type = np.float16) -> np.ndarray:
    return floats(*shape, spread=gain / shape[-1] ** 0.5).astype(kind)


def norm(width: int) -> np.ndarray:
    return rng.uniform(0.5, 1.5, width).astype(np.float32)


def layer_tensors(index: int) -> dict[str, np.ndarray]:
    tensors = {
        "attn_q_a": matrix(RANK, HIDDEN),
        "attn_q_a_norm": norm(RANK),
        "attn_q_b": matrix(HEADS * HEAD_DIM, RANK),
        "attn_kv": matrix(HEAD_DIM, HIDDEN),
        "attn_kv_a_norm": norm(HEAD_DIM),
        "attn_sinks": 1 + floats(HEADS),
        "attn_output_a": matrix(GROUPS * RANK, HEADS * HEAD_DIM // GROUPS),
        "attn_output_b": matrix(HIDDEN, GROUPS * RANK),
        "ffn_gate_inp": matrix(EXPERTS, HIDDEN, gain=2, kind=np.float32),
        "exp_probs_b.bias": floats(EXPERTS, spread=0.2),
        "exp_probs_b_vl.bias": floats(EXPERTS),
    }
    for kind, stack in {"exps": (EXPERTS,), "shexp": ()}.items():
        tensors[f"ffn_gate_{kind}"] = matrix(*stack, EXPERT_WIDTH, HIDDEN)
        tensors[f"ffn_up_{kind}"] = matrix(*stack, EXPERT_WIDTH, HIDDEN)
        tensors[f"ffn_down_{kind}"] = matrix(*stack, HIDDEN, EXPERT_WIDTH)
    mixes = STREAMS * (2 + STREAMS)
    for part in ("attn", "ffn"):
        tensors[f"{part}_norm"] = norm(HIDDEN)
        tensors[f"hc_{part}_fn"] = matrix(mixes, STREAMS * HIDDEN, kind=np.float32)
        tensors[f"hc_{part}_base"] = floats(mixes, spread=1.5)
        tensors[f"hc_{part}_scale"] = norm(3) / 2
    if index in KV_SOURCES:
        for part in ("kv", "gate")[: RATIOS[index]]:
            tensors[f"attn_compressor_{part}"] = matrix(HEAD_DIM, HIDDEN)
        tensors["attn_compressor_norm"] = norm(HEAD_DIM)
        tensors["indexer.attn_k"] = matrix(INDEX_DIM, HEAD_DIM)
        tensors["indexer.k_norm"] = norm(INDEX_DIM)
    if index in INDEXERS:
        tensors["indexer.attn_q_b"] = matrix(INDEX_HEADS * INDEX_DIM, RANK)
        tensors["indexer.proj"] = matrix(INDEX_HEADS, HIDDEN)
    if index in ENGRAM_LAYERS:
        looked_up = (LONGEST_NGRAM - 1) * NGRAM_HEADS * ENGRAM_DIM
        tensors["engram_kv"] = matrix((STREAMS + 1) * HIDDEN, looked_up)
        tensors["engram_gate"] = floats(STREAMS, HIDDEN)
    return {f"blk.{index}.{name}": values for name, values in tensors.items()}


def main() -> None:
    writer = gguf.GGUFWriter(DATA / "reference" / "deepseek41.gguf", "deepseek41")
    for key, field in gguf.GGUFReader(DATA / "reference" / "deepseek4.gguf").fields.items():
        if key.startswith(("deepseek4.", "tokenizer.")) and key.partition(".")[2] not in SETTINGS:
            own = key.replace("deepseek4", "deepseek41")
            writer.add_key_value(own, field.contents(), *field.types)
    types = gguf.GGUFValueType
    for name, value in SETTINGS.items():
        key = f"deepseek41.{name}"
        if isinstance(value, np.ndarray):
            writer.add_key_value(key, value.tolist(), types.ARRAY, types.UINT64)
        elif isinstance(value, np.int32):
            writer.add_int32(key, int(value))
        elif value is not None:
            kind = types.UINT32 if isinstance(value, int) else types.get_type(value)
            writer.add_key_value(key, value, kind)
    tensors = {
        "token_embd": matrix(VOCABULARY, HIDDEN, gain=HIDDEN**0.5),
        "per_layer_token_embd": matrix(sum(BUCKETS), ENGRAM_DIM, gain=ENGRAM_DIM**0.5),
        "output_norm": norm(HIDDEN),
        "output": matrix(VOCABULARY, HIDDEN, gain=2.5),
    }
    for index in range(len(RATIOS)):
        tensors |= layer_tensors(index)
    for name, values in tensors.items():
        writer.add_tensor(name if name.endswith(".bias") else f"{name}.weight", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
