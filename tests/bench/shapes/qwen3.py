"""Qwen3-30B-A3B."""

from collections.abc import Iterator

from gguf_writer import Q4_K, Q6_K, Tensor, Value
from synthetic_weights import embedding_and_head, matrix, router, vector

from shapes.common import Options, Shape, experts, usual_settings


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


QWEN3_30B = Shape("qwen3moe", "qwen2", 48, 151936, qwen3_settings, qwen3_tensors)
