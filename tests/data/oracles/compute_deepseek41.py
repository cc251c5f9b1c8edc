#!/usr/bin/env python3
"""Writes reference/deepseek41.json.

It takes one position at a time, and its rows are rival tokens for that position. The one that is
furthest from a tie among experts or entries goes on.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import write_deepseek41 as shape
from blocks import DATA, STREAMS, Model, best_five, choose, compact, log_softmax, sigmoid, softmax

WINDOW, ROTARY_DIM, YARN_FACTOR, YARN_CONTEXT = 16, 32, 16, 512
RIVALS, SHORT, LONG, PROMPT, GREEDY = 64, 200, 400, 24, 32
INDEX_SCALE = 1 / 20  # Brings the indexer's scores to the range of the router's.
LEAST_MARGIN = 0.003  # Rounding to float16 can overturn a third of that.

model = Model("deepseek41", epsilon=1e-20, experts_per_row=3, routed_scale=1.5, swiglu_limit=1.5)


def rope(x: np.ndarray, position: int, ratio: int) -> np.ndarray:
    pairs = np.arange(ROTARY_DIM // 2)
    base = 1.6e5 if ratio > 0 else 1e4
    frequencies = base ** (-pairs / len(pairs))
    if ratio > 0:
        ramp = len(pairs) * np.log(YARN_CONTEXT / (2 * np.pi * np.array([32, 1]))) / np.log(base)
        frequencies *= np.interp(pairs, [np.floor(ramp[0]), np.ceil(ramp[1])], [1, 1 / YARN_FACTOR])
    turned = x[..., -ROTARY_DIM:].copy().view(complex) * np.exp(1j * position * frequencies)
    return np.concatenate([x[..., :-ROTARY_DIM], turned.view(float)], -1)


class Step:
    """One position of the sequence that `past` holds."""

    def __init__(self, past: dict[str, list[np.ndarray]], tokens: np.ndarray):
        self.past, self.position = past, len(past["tokens"])
        self.new = {"tokens": tokens}
        self.margins = np.full(len(tokens), np.inf)
        self.source = ""
        self.chosen = self.candidates = np.empty(0, bool)

        streams = model["token_embd"][tokens, None].repeat(STREAMS, 1)
        lagging = np.eye(STREAMS)[:, :1]
        for index in range(len(shape.RATIOS)):
            if index in shape.ENGRAM_LAYERS:
                streams = streams + self.engram(streams, index)
            for name, part in {"attn": self.attention, "ffn": self.experts}.items():
                x = model.norm((lagging * streams).sum(1), f"blk.{index}.{name}_norm")
                lagging, write = model.hyper_connection(streams, f"blk.{index}.hc_{name}_")
                streams = write(part(x, index))
        hidden = model.norm((lagging * streams).sum(1), "output_norm")
        self.logprobs = log_softmax(model.linear(hidden, "output"))

    def keep(self, row: int) -> None:
        for name, rows in self.new.items():
            self.past[name].append(rows[row].copy())

    def seen(self, name: str, width: int, most: int = LONG) -> np.ndarray:
        """For each row, the last `most` of the vectors so far."""
        old = np.reshape(self.past[name][-most:], (1, len(self.past[name][-most:]), width))
        parts = [old.repeat(len(self.margins), 0)]
        if name in self.new:
            parts.append(self.new[name][:, None])
        return np.hstack(parts)[:, -most:]

    def choose(self, scores: np.ndarray, count: int) -> np.ndarray:
        chosen, margins = choose(scores, count)
        self.margins = np.minimum(self.margins, margins)
        return chosen

    def engram(self, streams: np.ndarray, index: int) -> np.ndarray:
        module, block = shape.ENGRAM_LAYERS.index(index), f"blk.{index}."
        tokens: list[Any] = [self.new["tokens"], *self.past["tokens"][::-1]]
        tokens += [shape.PAD_TOKEN] * 3
        head = module * (shape.LONGEST_NGRAM - 1) * shape.NGRAM_HEADS
        hashes, found = 0, []
        for back, multiplier in enumerate(shape.MULTIPLIERS[module]):
            hashes = hashes ^ shape.TOKEN_MAP[tokens[back]] * multiplier
            for _ in range(shape.NGRAM_HEADS if back > 0 else 0):
                rows = shape.OFFSETS[head] + hashes % shape.BUCKETS[head]
                found.append(model["per_layer_token_embd"][rows])
                head += 1
        projected = model.linear(np.hstack(found), block + "engram_kv")
        keys, value = np.split(projected.reshape(len(streams), STREAMS + 1, -1), [STREAMS], 1)
        products = model.norm(streams) * model.norm(keys) * model[block + "engram_gate"]
        match = products.sum(-1, keepdims=True) / shape.HIDDEN**0.5
        return sigmoid(np.copysign(np.sqrt(np.maximum(abs(match), 1e-6)), match)) * value

    def compress(self, x: np.ndarray, block: str, ratio: int) -> None:
        self.source, self.new[block + "inputs"] = block, x
        if (self.position + 1) % ratio != 0:
            return
        inputs = self.seen(block + "inputs", shape.HIDDEN, ratio)
        values = model.linear(inputs, block + "attn_compressor_kv")
        if ratio > 1:
            values *= softmax(model.linear(inputs, block + "attn_compressor_gate"), 1)
        entry = model.norm(values.sum(1), block + "attn_compressor_norm")
        key = model.norm(model.linear(entry, block + "indexer.attn_k"), block + "indexer.k_norm")
        for name, vector in {"entries": entry, "keys": key}.items():
            self.new[block + name] = rope(vector, self.position + 1 - ratio, ratio)

    def select(self, x: np.ndarray, low: np.ndarray, index: int) -> None:
        queries = model.linear(low, f"blk.{index}.indexer.attn_q_b")
        queries = queries.reshape(len(x), -1, shape.INDEX_DIM)
        keys = self.seen(self.source + "keys", shape.INDEX_DIM)
        products = rope(queries, self.position, shape.RATIOS[index]) @ keys.swapaxes(1, 2)
        weights = model.linear(x, f"blk.{index}.indexer.proj")[..., None]
        scores = INDEX_SCALE * (weights * np.maximum(products, 0)).sum(1)
        count, size = scores.shape[1], shape.CANDIDATE_BLOCK
        if index == shape.CANDIDATE_SOURCE:
            blocks = np.maximum.reduceat(scores, range(0, count, size), 1)
            blocks[:, -1] = np.inf
            self.candidates = self.choose(blocks, shape.CANDIDATES).repeat(size, 1)[:, :count]
        elif index > shape.CANDIDATE_SOURCE:
            scores[~self.candidates] = -np.inf
        self.chosen = self.choose(scores, shape.TOP_K)

    def attention(self, x: np.ndarray, index: int) -> np.ndarray:
        block, ratio, dim = f"blk.{index}.", shape.RATIOS[index], shape.HEAD_DIM
        low = model.norm(model.linear(x, block + "attn_q_a"), block + "attn_q_a_norm")
        queries = model.linear(low, block + "attn_q_b").reshape(len(x), -1, dim)
        own = model.norm(model.linear(x, block + "attn_kv"), block + "attn_kv_a_norm")
        self.new[block + "window"] = rope(own, self.position, ratio)
        keys = self.seen(block + "window", dim, WINDOW)
        if index in shape.KV_SOURCES:
            self.compress(x, block, ratio)
        if index in shape.INDEXERS:
            self.select(x, low, index)
        mask = np.ones(keys.shape[:2], bool)
        if ratio > 0:
            keys = np.hstack([keys, self.seen(self.source + "entries", dim)])
            mask = np.hstack([mask, self.chosen])
        scores = rope(queries, self.position, ratio) @ keys.swapaxes(1, 2) / dim**0.5
        shares = np.exp(scores) * mask[:, None]
        shares /= shares.sum(-1, keepdims=True) + np.exp(model[block + "attn_sinks"])[:, None]
        groups = rope(shares @ keys, -self.position, ratio).reshape(len(x), shape.GROUPS, -1, 1)
        down = model[block + "attn_output_a"].reshape(shape.GROUPS, shape.RANK, -1)
        return model.linear((down @ groups).reshape(len(x), -1), block + "attn_output_b")

    def experts(self, x: np.ndarray, index: int) -> np.ndarray:
        output, margins = model.feed_forward(
            x, f"blk.{index}.", lambda logits: np.sqrt(np.logaddexp(0, logits))
        )
        self.margins = np.minimum(self.margins, margins)
        return output


def draw_case() -> dict[str, Any]:
    rng = np.random.default_rng(1)
    past: dict[str, list[np.ndarray]] = defaultdict(list)
    logprobs = []
    for _ in range(LONG):
        step = Step(past, rng.choice(shape.VOCABULARY, RIVALS, replace=False))
        row = int(step.margins.argmax())
        assert step.margins[row] > LEAST_MARGIN
        step.keep(row)
        logprobs.append(step.logprobs[row])
    tokens = [int(token) for token in past["tokens"]]
    following = [round(row[token], 5) for row, token in zip(logprobs, tokens[1:], strict=False)]
    return {"tokens": tokens, "top": list(map(best_five, logprobs)), "next_logprob": following}


def decode_greedily(past: dict[str, list[np.ndarray]], prompt: list[int]) -> dict[str, Any] | None:
    """`past` holds the start of the prompt. None if the rest meets a near tie."""
    past = defaultdict(list, {key: list(values) for key, values in past.items()})
    tokens = list(prompt)
    margins: list[float] = []
    while len(margins) < GREEDY:
        step = Step(past, np.array([tokens[len(past["tokens"])]]))
        step.keep(0)
        (best, first), (_, second), *_ = best_five(step.logprobs[0])
        if len(past["tokens"]) == len(tokens):
            tokens.append(best)
            margins.append(round(first - second, 5))
        if step.margins[0] < LEAST_MARGIN:
            return None
    if min(margins) < 10 * LEAST_MARGIN:
        return None
    return {"prompt": prompt, "tokens": tokens[len(prompt) :], "margins": margins}


def greedy_cases(tokens: list[int]) -> Iterator[dict[str, Any] | None]:
    """Each prompt is a start of `tokens`, and one more token."""
    past: dict[str, list[np.ndarray]] = defaultdict(list)
    for length, token in enumerate(tokens, 1):
        Step(past, np.array([token])).keep(0)
        for last in range(shape.VOCABULARY if length >= PROMPT else 0):
            yield decode_greedily(past, [*tokens[:length], last])


def main() -> None:
    long = draw_case()
    short = {key: values[: SHORT - LONG] for key, values in long.items()}
    greedy = next(filter(None, greedy_cases(short["tokens"])))
    text = compact(short | {"greedy": greedy, "long": long})
    (DATA / "reference" / "deepseek41.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
