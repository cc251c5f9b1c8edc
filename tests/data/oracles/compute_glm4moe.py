#!/usr/bin/env python3
"""Writes drafts/glm4moe.json, from the reference model and its MTP head."""

import numpy as np
from blocks import Model, softmax, write_cases

LAYERS, HEAD_DIM, ROTARY_DIM, GROUP_SIZE = 3, 128, 64, 2
HEAD = f"blk.{LAYERS}."
LEAST_MARGIN = 0.003  # Between router scores. A float16 cache could decide a nearer tie otherwise.

model = Model("glm4moe", epsilon=1e-5, experts_per_row=3, routed_scale=2.5)


def rope(x: np.ndarray) -> np.ndarray:
    half = ROTARY_DIM // 2
    angles = np.arange(x.shape[1])[:, None] * 1e6 ** (-np.arange(half) / half)
    turned = (x[..., :half] + 1j * x[..., half:ROTARY_DIM]) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag, x[..., ROTARY_DIM:]], -1)


def attention(x: np.ndarray, block: str) -> np.ndarray:
    rows = len(x)
    q, k, v = (
        model.linear(x, f"{block}attn_{part}").reshape(rows, -1, HEAD_DIM).swapaxes(0, 1)
        for part in "qkv"
    )
    q, k = rope(model.norm(q, block + "attn_q_norm")), rope(model.norm(k, block + "attn_k_norm"))
    scores = q @ k.repeat(GROUP_SIZE, 0).swapaxes(1, 2) / HEAD_DIM**0.5
    scores += np.triu(np.full((rows, rows), -np.inf), 1)
    heads = softmax(scores) @ v.repeat(GROUP_SIZE, 0)
    return model.linear(heads.swapaxes(0, 1).reshape(rows, -1), block + "attn_output")


def layer(x: np.ndarray, block: str) -> tuple[np.ndarray, np.ndarray]:
    x = x + attention(model.norm(x, block + "attn_norm"), block)
    output, margins = model.feed_forward(model.norm(x, block + "post_attention_norm"), block)
    return x + output, margins


def main() -> None:
    x = model["token_embd"][model.reference["tokens"]]
    margins = np.ones(len(x))
    for index in range(LAYERS):
        x, own = layer(x, f"blk.{index}.")
        margins = np.minimum(margins, own)
    hidden = model.norm(x, "output_norm")
    model.assert_matches_reference(hidden)

    cases = []
    for position in range(2, 180, 3):  # Tests run further rows after each.
        known = hidden[:position].copy()
        top, margin = model.draft(known, HEAD, layer)
        known[-2] = 0
        resumed, resumed_margin = model.draft(known, HEAD, layer)
        if min(margins[position - 1], margin, resumed_margin) > LEAST_MARGIN:
            cases.append({"position": position, "top": top, "resumed": resumed})
    write_cases(model.name, cases)


if __name__ == "__main__":
    main()
