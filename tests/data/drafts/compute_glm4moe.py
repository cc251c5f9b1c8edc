#!/usr/bin/env python3
"""Writes glm4moe.json, from a float64 computation of the reference model and its MTP head."""

import json
from pathlib import Path

import gguf
import numpy as np

HERE = Path(__file__).resolve().parent
MODEL = HERE.parent / "reference" / "glm4moe.gguf"
LAYERS, HEAD_DIM, ROTARY_DIM, GROUP_SIZE, TOP_K, ROUTED_SCALE = 3, 128, 64, 2, 3, 2.5
HEAD = f"blk.{LAYERS}."
DEPTH = 3
LEAST_MARGIN = 0.003  # Between router scores. A float16 cache could decide a nearer tie otherwise.

weights = {t.name: t.data.astype(np.float64) for t in gguf.GGUFReader(MODEL).tensors}


def norm(x: np.ndarray, name: str) -> np.ndarray:
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weights[name + ".weight"]


def linear(x: np.ndarray, name: str) -> np.ndarray:
    return x @ weights[name + ".weight"].T + weights.get(name + ".bias", 0)


def log_softmax(x: np.ndarray) -> np.ndarray:
    x = x - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def rope(x: np.ndarray) -> np.ndarray:
    half = ROTARY_DIM // 2
    angles = np.arange(x.shape[1])[:, None] * 1e6 ** (-np.arange(half) / half)
    turned = (x[..., :half] + 1j * x[..., half:ROTARY_DIM]) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag, x[..., ROTARY_DIM:]], -1)


def attention(x: np.ndarray, block: str) -> np.ndarray:
    rows = len(x)
    q, k, v = (
        linear(x, f"{block}attn_{part}").reshape(rows, -1, HEAD_DIM).swapaxes(0, 1)
        for part in "qkv"
    )
    q, k = rope(norm(q, block + "attn_q_norm")), rope(norm(k, block + "attn_k_norm"))
    scores = q @ k.repeat(GROUP_SIZE, 0).swapaxes(1, 2) / HEAD_DIM**0.5
    scores += np.triu(np.full((rows, rows), -np.inf), 1)
    heads = np.exp(log_softmax(scores)) @ v.repeat(GROUP_SIZE, 0)
    return linear(heads.swapaxes(0, 1).reshape(rows, -1), block + "attn_output")


def swiglu(x: np.ndarray, block: str, kind: str = "") -> np.ndarray:
    gate, up, down = (
        weights[f"{block}ffn_{part}{kind}.weight"].swapaxes(-1, -2)
        for part in ("gate", "up", "down")
    )
    return (x @ gate / (1 + np.exp(-x @ gate)) * (x @ up)) @ down


def layer(x: np.ndarray, block: str) -> tuple[np.ndarray, np.ndarray]:
    """Also gives each row's margin between the last chosen expert and the next."""
    x = x + attention(norm(x, block + "attn_norm"), block)
    normed = norm(x, block + "post_attention_norm")
    if block + "ffn_gate.weight" in weights:
        return x + swiglu(normed, block), np.ones(len(x))
    scores = 1 / (1 + np.exp(-linear(normed, block + "ffn_gate_inp")))
    biased = scores + weights[block + "exp_probs_b.bias"]
    ranked = np.sort(biased)
    chosen = scores * (biased >= ranked[:, -TOP_K, None])
    chosen *= ROUTED_SCALE / chosen.sum(-1, keepdims=True)
    routed = np.einsum("re,erd->rd", chosen, swiglu(normed, block, "_exps"))
    return x + routed + swiglu(normed, block, "_shexp"), ranked[:, -TOP_K] - ranked[:, -TOP_K - 1]


def run_model(tokens: list[int]) -> tuple[np.ndarray, np.ndarray]:
    x, margins = weights["token_embd.weight"][tokens], np.ones(len(tokens))
    for index in range(LAYERS):
        x, own = layer(x, f"blk.{index}.")
        margins = np.minimum(margins, own)
    return norm(x, "output_norm"), margins


def draft(tokens: list[int], hidden: np.ndarray) -> tuple[list[list[tuple[int, float]]], float]:
    """Runs the head on the tokens that follow the rows of `hidden`. Also gives its least margin."""
    previous = np.vstack([np.zeros_like(hidden[0]), hidden])
    table = norm(weights[HEAD + "nextn.embed_tokens.weight"], HEAD + "nextn.enorm")
    tops = []
    for _ in range(DEPTH):
        joined = np.hstack([table[tokens[: len(previous)]], norm(previous, HEAD + "nextn.hnorm")])
        x, margins = layer(linear(joined, HEAD + "nextn.eh_proj"), HEAD)
        last = norm(x[-1], HEAD + "nextn.shared_head_norm")
        logprobs = log_softmax(linear(last, HEAD + "nextn.shared_head_head"))
        tops.append([(int(i), round(logprobs[i], 5)) for i in np.argsort(-logprobs)[:5]])
        previous = np.vstack([previous, last])
    return tops, margins[-DEPTH:].min()


def main() -> None:
    reference = json.loads(MODEL.with_suffix(".json").read_text())
    tokens = reference["tokens"]
    hidden, margins = run_model(tokens)
    logprobs = log_softmax(linear(hidden, "output"))[np.arange(len(tokens) - 1), tokens[1:]]
    np.testing.assert_allclose(logprobs, reference["next_logprob"], atol=1e-3)

    cases = []
    for position in range(2, 180, 3):  # Tests run further rows after each.
        known = hidden[:position].copy()
        top, margin = draft(tokens, known)
        known[-2] = 0
        resumed, resumed_margin = draft(tokens, known)
        if min(margins[position - 1], margin, resumed_margin) > LEAST_MARGIN:
            case = {"position": position, "top": top, "resumed": resumed}
            cases.append(json.dumps(case, separators=(",", ":")))
    (HERE / "glm4moe.json").write_text("[\n" + ",\n".join(cases) + "\n]\n")


if __name__ == "__main__":
    main()
