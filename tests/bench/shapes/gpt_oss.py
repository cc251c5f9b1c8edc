"""gpt-oss-120b."""

from collections.abc import Iterator

import numpy as np
from gguf_writer import F32, MXFP4, Q8_0, Tensor, Value
from synthetic_weights import embedding_and_head, matrix, rng, router, vector

from shapes.common import Options, Shape, experts, usual_settings


def gpt_oss_settings(_: Options) -> dict[str, Value]:
    return usual_settings(2880, (64, 8, 64), (4, 128, 2880)) | {
        "context_length": 131072,
        "feed_forward_length": 2880,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "attention.sliding_window": 128,
        "rope.freq_base": 1.5e5,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 32.0,
        "rope.scaling.original_context_length": 4096,
    }


def gpt_oss_tensors(options: Options) -> Iterator[Tensor]:
    hidden, count = 2880, 128

    def bias(name: str, *shape: int) -> Tensor:
        size = 0.1 if options.loud else 0.001
        return Tensor(
            f"{name}.bias", shape, F32, lambda: [size * rng.standard_normal(shape, np.float32)]
        )

    yield from embedding_and_head(hidden, options.vocabulary, Q8_0, options.loud)
    yield vector("output_norm", hidden)
    for layer in range(options.layers):
        block = f"blk.{layer}."
        yield from (vector(block + name, hidden) for name in ("attn_norm", "post_attention_norm"))
        for name, rows in {"attn_q": 4096, "attn_k": 512, "attn_v": 512}.items():
            yield from (matrix(block + name, (hidden, rows), Q8_0), bias(block + name, rows))
        yield vector(block + "attn_sinks", 64, 3)
        yield matrix(block + "attn_output", (4096, hidden), Q8_0, 2 if options.loud else 0.064)
        yield bias(block + "attn_output", hidden)
        yield router(block + "ffn_gate_inp", hidden, count)
        yield bias(block + "ffn_gate_inp", count)
        yield from experts(block, hidden, hidden, count, MXFP4, MXFP4)
        yield from (bias(f"{block}ffn_{n}_exps", hidden, count) for n in ("gate", "up", "down"))


GPT_OSS_120B = Shape("gpt-oss", "gpt-4o", 36, 201088, gpt_oss_settings, gpt_oss_tensors)
