#!/usr/bin/env python3
"""Writes drafts/glm5-next.json, from the reference model and its MTP head."""

import numpy as np
from blocks import STREAMS, Model, choose, sigmoid, softmax, write_cases

LAYERS, HEADS, DECAY_BOUND, BLOCK, CHOSEN_BLOCKS = 3, 2, -5, 4, 6
HEAD = f"blk.{LAYERS}."
LEAST_MARGIN = 0.003  # A float16 cache could decide a nearer tie otherwise.
INDEX_SCALE = 1 / 200  # Brings the indexer's scores to the range of the router's.

model = Model("glm5-next", epsilon=1e-5, experts_per_row=3, routed_scale=2.5, swiglu_limit=1.5)


def by_head(x: np.ndarray) -> np.ndarray:
    return x.reshape(len(x), HEADS, -1)


def delta_attention(x: np.ndarray, block: str) -> np.ndarray:
    def convolved(part: str) -> np.ndarray:
        taps = model[f"{block}ssm_conv1d_{part}"].squeeze().T
        padded = np.pad(model.linear(x, f"{block}attn_{part}"), ((len(taps) - 1, 0), (0, 0)))
        y = np.sum([tap * padded[i : i + len(x)] for i, tap in enumerate(taps)], 0)
        return by_head(y * sigmoid(y))

    def low_rank(part: str) -> np.ndarray:
        return model.linear(model.linear(x, f"{block}ssm_{part}_a"), f"{block}ssm_{part}_b")

    q, k, v = map(convolved, "qkv")
    q, k = (y / np.sqrt((y * y).sum(-1, keepdims=True) + 1e-6) for y in (q, k))
    alphas = by_head(low_rank("f") + model[block + "ssm_dt.bias"])
    retention = np.exp(DECAY_BOUND * sigmoid(-model[block + "ssm_a"][:, None] * alphas))
    betas = sigmoid(model.linear(x, block + "ssm_beta"))
    dim = q.shape[-1]
    state, results = np.zeros((HEADS, dim, dim)), []
    for row in range(len(x)):
        state *= retention[row, :, :, None]
        change = betas[row, :, None, None] * (v[row, :, None] - k[row, :, None] @ state)
        state += k[row, :, :, None] * change
        results.append((q[row, :, None] @ state)[:, 0] / dim**0.5)
    heads = model.norm(np.array(results), block + "ssm_norm") * sigmoid(by_head(low_rank("g")))
    return model.linear(heads.reshape(len(x), -1), block + "attn_output")


def attended(x: np.ndarray, low: np.ndarray, block: str) -> tuple[np.ndarray, np.ndarray]:
    """A mask of the tokens that each row attends to, and the margin of its choice."""
    rows, blocks = len(x), len(x) // BLOCK
    keys = model.linear(x, block + "indexer.attn_k")
    dim = keys.shape[-1]
    keys = (keys - keys.mean(-1, keepdims=True)) / np.sqrt(keys.var(-1, keepdims=True) + 1e-6)
    keys = keys * model[block + "indexer.k_norm"] + model[block + "indexer.k_norm.bias"]
    gates = model.linear(x, block + "indexer_compressor_gate")
    keys, gates = (y[: blocks * BLOCK].reshape(blocks, BLOCK, dim) for y in (keys, gates))
    pooled = (softmax(gates + model[block + "indexer_compressor_ape"], 1) * keys).sum(1)
    queries = model.linear(low, block + "indexer.attn_q_b").reshape(rows, -1, dim)
    weights = model.linear(x, block + "indexer.proj")[..., None]
    scores = INDEX_SCALE * (weights * np.maximum(queries @ pooled.T, 0)).sum(1)
    is_complete = np.arange(blocks) < np.arange(1, rows + 1)[:, None] // BLOCK
    chosen, margins = choose(np.where(is_complete, scores, -np.inf), CHOSEN_BLOCKS)
    mask = np.tri(rows, dtype=bool)
    mask[:, : blocks * BLOCK] &= (chosen | ~is_complete).repeat(BLOCK, 1)
    return mask, margins


def latent_attention(x: np.ndarray, block: str) -> tuple[np.ndarray, np.ndarray]:
    low = model.norm(model.linear(x, block + "attn_q_a"), block + "attn_q_a_norm")
    latents = model.norm(model.linear(x, block + "attn_kv_a_mqa"), block + "attn_kv_a_norm")
    q = by_head(model.linear(low, block + "attn_q_b")).swapaxes(0, 1)
    k = latents @ model[block + "attn_k_b"]
    v = latents @ model[block + "attn_v_b"].swapaxes(1, 2)
    mask, margins = attended(x, low, block)
    heads = softmax(np.where(mask, q @ k.swapaxes(1, 2) / q.shape[-1] ** 0.5, -np.inf)) @ v
    return model.linear(heads.swapaxes(0, 1).reshape(len(x), -1), block + "attn_output"), margins


def mixer(x: np.ndarray, block: str) -> tuple[np.ndarray, np.ndarray]:
    if block + "ssm_a" in model.weights:
        return delta_attention(x, block), np.ones(len(x))
    return latent_attention(x, block)


PARTS = {"attn": mixer, "ffn": model.feed_forward}


def head_layer(x: np.ndarray, block: str) -> tuple[np.ndarray, np.ndarray]:
    margins = np.ones(len(x))
    for name, part in PARTS.items():
        output, own = part(model.norm(x, f"{block}{name}_norm"), block)
        x, margins = x + output, np.minimum(margins, own)
    return x, margins


def main() -> None:
    streams = model["token_embd"][model.reference["tokens"], None].repeat(STREAMS, 1)
    for block in (f"blk.{index}." for index in range(LAYERS)):
        for name, part in PARTS.items():
            weights, write = model.hyper_connection(streams, f"{block}hc_{name}_")
            x = model.norm((weights * streams).sum(1), f"{block}{name}_norm")
            streams = write(part(x, block)[0])
    hidden = model.norm(streams.mean(1), "output_norm")
    model.assert_matches_reference(hidden)

    cases = []
    for position in range(2, 180, 3):  # Tests run further rows after each.
        top, margin = model.draft(hidden[:position], HEAD, head_layer)
        if margin > LEAST_MARGIN:
            cases.append({"position": position, "top": top})
    write_cases(model.name, cases)


if __name__ == "__main__":
    main()
