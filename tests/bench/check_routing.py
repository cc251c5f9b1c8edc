#!/usr/bin/env python3
"""Simulates the routing of make_model.py's weights, beside figures published for the real models.

The text is as measure.py samples it, and each router sees a token's embedding alone. A hit rate is
that of an LRU cache for each layer, which starts empty.
"""

import argparse
from dataclasses import dataclass

import numpy as np
from synthetic_weights import (
    DEEPSEEK_ROUTING,
    FLASH_NEXT_ROUTING,
    QWEN3_ROUTING,
    TOPIC_SIZE,
    Routing,
    embeddings,
    rng,
)
from tables import print_table

HIDDEN, LAYERS, TOPIC_TOKENS = 512, 24, 12


@dataclass
class Published:
    routing: Routing
    experts: int
    top_k: int
    tokens: int
    hit_percents: dict[int, int]  # By the percentage of the experts that is cached.


PUBLISHED = {
    "Qwen3-30B": Published(QWEN3_ROUTING, 128, 6, 128, {6: 38, 12: 57, 18: 71, 24: 80, 36: 92}),
    "Flash-Next": Published(
        FLASH_NEXT_ROUTING, 512, 10, 300, {18: 44, 36: 62, 54: 72, 73: 79, 100: 85}
    ),
    "DeepSeek": Published(DEEPSEEK_ROUTING, 256, 6, 10760, {7: 59, 13: 72, 26: 86, 52: 95}),
}


def choices(model: Published) -> np.ndarray:
    """Each token's experts in one layer."""
    topics = np.cumsum(rng.random(model.tokens) < 1 / TOPIC_TOKENS)
    text = topics * TOPIC_SIZE + rng.integers(0, TOPIC_SIZE, model.tokens)
    tokens, places = np.unique(text, return_inverse=True)
    vectors = rng.standard_normal((topics[-1] + 1, HIDDEN), np.float32)
    rows = embeddings(vectors[tokens // TOPIC_SIZE], rng)[places]
    logits = rows @ model.routing.weights(HIDDEN, model.experts).T
    return np.argpartition(-logits, model.top_k)[:, : model.top_k]


def reuse_distances(model: Published) -> np.ndarray:
    """For each choice, the smallest cache that has its expert."""
    last_use, distances = np.zeros(model.experts), []
    for time, chosen in enumerate(choices(model), 1):
        own = last_use[chosen]
        distances.append(np.where(own > 0, (last_use >= own[:, None]).sum(1), np.inf))
        last_use[chosen] = time + rng.random(model.top_k)
    return np.array(distances)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows = []
    for name, model in PUBLISHED.items():
        distances = np.array([reuse_distances(model) for _ in range(LAYERS)])
        hits = [(100 * distances <= part * model.experts).mean() for part in model.hit_percents]
        columns = [model.hit_percents, model.hit_percents.values(), [round(100 * x) for x in hits]]
        rows.append([name, *(", ".join(map(str, column)) for column in columns)])
    heads = ["Shapes", "Cached, %", "Published hits, %", "Synthetic hits, %"]
    print_table(heads, rows)


if __name__ == "__main__":
    main()
