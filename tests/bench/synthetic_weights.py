"""Random weights whose routing is shaped like a trained model's.

So an expert cache gets neither a free ride nor pure noise: some experts are more popular than
others, and tokens come in topics of 32 that route alike. Sampled at temperature 1 with top-k 40, as
measure.py does, the text stays in a topic for about ten tokens. check_routing.py compares the
result with the routing that is published for the real models.
"""

import functools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from gguf_writer import BF16, BLOCKS, F32, IQ3_XXS, IQ4_NL, MXFP4, Q4_K, Q6_K, Q8_0, Tensor, Value

TOPIC_SIZE, FIRST_WORD = 32, 288
# The topic's part of the variance in each half of an embedding. The rest is the token's own.
TOPIC_PARTS = np.array([0.9, 0.1], np.float32)
POOL_WEIGHTS = 1 << 27
# Where a block's float16 scale lies, and the root mean square of random weights with a scale of 1.
SCALES = {Q8_0: (0, 73.9), IQ4_NL: (0, 67.5), IQ3_XXS: (0, 138.0), Q6_K: (208, 73.9 * 18.5)}
rng = np.random.default_rng(1)


def half_bytes(values: float | np.ndarray) -> np.ndarray:
    return np.asarray(values, np.float16).reshape(-1, 1).view(np.uint8)


def quantize_q6_k(rows: np.ndarray, std: float) -> np.ndarray:
    q = (np.clip(np.rint(rows * (10 / std)), -32, 31) + 32).astype(np.uint8).reshape(-1, 2, 4, 32)
    blocks = np.ones((len(q), 210), np.uint8)
    blocks[:, :128] = ((q[:, :, :2] & 15) | (q[:, :, 2:] & 15) << 4).reshape(-1, 128)
    high = q >> 4
    blocks[:, 128:192] = (
        high[:, :, 0] | high[:, :, 1] << 2 | high[:, :, 2] << 4 | high[:, :, 3] << 6
    ).reshape(-1, 64)
    blocks[:, 208:] = half_bytes(std / 10)
    return blocks


def quantize_q8_0(rows: np.ndarray, std: float) -> np.ndarray:
    codes = np.clip(np.rint(rows * (32 / std)), -127, 127).astype(np.int8).reshape(-1, 32)
    return np.hstack([half_bytes(std / 32).repeat(len(codes), 0), codes.view(np.uint8)])


def encode(rows: np.ndarray, kind: int, std: float) -> np.ndarray:
    if kind == Q6_K:
        return quantize_q6_k(rows, std)
    if kind == Q8_0:
        return quantize_q8_0(rows, std)
    floats = rows.astype(np.float32)
    return (floats.view(np.uint32) >> 16).astype(np.uint16) if kind == BF16 else floats


@functools.cache
def pool_of(kind: int, std: float) -> np.ndarray:
    """Blocks of zero-mean weights with about the given standard deviation."""
    weights, block_bytes = BLOCKS[kind]
    if weights == 1:
        return encode(rng.standard_normal(POOL_WEIGHTS // 16, np.float32) * std, kind, std)
    count = POOL_WEIGHTS // weights
    blocks = np.frombuffer(bytearray(rng.bytes(count * block_bytes)), np.uint8).reshape(count, -1)
    if kind == MXFP4:
        blocks[:, 0] = 127 + round(math.log2(std / 2.93))
    elif kind == Q4_K:
        step = std / (45.0 * 4.61)
        scales = rng.integers(24, 64, (count, 8), np.uint8)
        blocks[:, 0:2], blocks[:, 2:4] = half_bytes(step), half_bytes(7.5 * step)
        blocks[:, 4:8] = blocks[:, 8:12] = scales[:, :4] | (scales[:, 4:] >> 4 << 6)
        blocks[:, 12:16] = (scales[:, 4:] & 15) * 17
    else:
        at, size = SCALES[kind]
        blocks[:, at : at + 2] = half_bytes(rng.choice([-1, 1], count) * std / size)
    return blocks


def matrix(name: str, shape: tuple[int, ...], kind: int, gain: float = 1) -> Tensor:
    """It multiplies the size of its input by `gain`."""

    def windows() -> Iterator[np.ndarray]:
        """Drawing every block afresh would take minutes."""
        pool = pool_of(kind, gain / math.sqrt(shape[0]))
        blocks, most = math.prod(shape) // BLOCKS[kind][0], len(pool) // 2
        for done in range(0, blocks, most):
            count = min(most, blocks - done)
            start = rng.integers(0, len(pool) - count)
            yield pool[start : start + count]

    return Tensor(f"{name}.weight", shape, kind, windows)


def vector(name: str, width: int, value: float = 1, suffix: str = ".weight") -> Tensor:
    return Tensor(name + suffix, (width,), F32, lambda: [np.full(width, value, np.float32)])


def first_half(name: str, hidden: int) -> Tensor:
    """It hands a draft head the token's embedding, so that the head keeps to the topic too."""
    rows = functools.partial(np.eye, hidden, 2 * hidden)
    return Tensor(f"{name}.weight", (2 * hidden, hidden), BF16, lambda: [encode(rows(), BF16, 1)])


@dataclass(frozen=True)
class Routing:
    topic_part: float  # Of the variance of a router's logits. Within TOPIC_PARTS.
    popularity_spread: float  # The standard deviation of the logarithm of an expert's scale.

    def weights(self, hidden: int, experts: int) -> np.ndarray:
        first = (self.topic_part - TOPIC_PARTS[1]) / (TOPIC_PARTS[0] - TOPIC_PARTS[1])
        columns = np.repeat(np.sqrt(np.array([first, 1 - first]) * 2 / hidden), hidden // 2)
        popularity = np.exp(self.popularity_spread * rng.standard_normal((experts, 1)))
        weights: np.ndarray = rng.standard_normal((experts, hidden)) * popularity * columns
        return weights


QWEN3_ROUTING = Routing(0.35, 0.7)
FLASH_NEXT_ROUTING = Routing(0.2, 0.1)
DEEPSEEK_ROUTING = Routing(0.5, 0.5)


def router(
    name: str, hidden: int, experts: int, kind: int = F32, routing: Routing = QWEN3_ROUTING
) -> Tensor:
    def make() -> list[np.ndarray]:
        return [encode(routing.weights(hidden, experts), kind, 1)]

    return Tensor(f"{name}.weight", (hidden, experts), kind, make)


def embeddings(topics: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Of new tokens, given their topics' vectors."""
    parts = np.repeat(TOPIC_PARTS, topics.shape[1] // 2)
    own = random.standard_normal(topics.shape, np.float32)
    rows: np.ndarray = topics * np.sqrt(parts) + own * np.sqrt(1 - parts)
    return rows


def embedding_and_head(hidden: int, vocabulary: int, kind: int, loud: bool) -> list[Tensor]:
    """The head favours the last token's topic. A loud one instead spreads its logits widely."""
    count = vocabulary // TOPIC_SIZE
    topics = functools.cache(lambda: rng.standard_normal((count, hidden), np.float32))

    def in_parts(make: Callable[[np.ndarray, np.random.Generator], np.ndarray]) -> list[np.ndarray]:
        parts = np.array_split(np.arange(vocabulary), 256)
        topics()
        generators = [np.random.default_rng(seed) for seed in rng.integers(1 << 62, size=256)]
        with ThreadPoolExecutor() as pool:
            return list(pool.map(make, parts, generators))

    def embed(tokens: np.ndarray, random: np.random.Generator) -> np.ndarray:
        return encode(embeddings(topics()[tokens // TOPIC_SIZE], random), kind, 1)

    def predict(tokens: np.ndarray, random: np.random.Generator) -> np.ndarray:
        std = 1.8 / hidden
        factors = (random.uniform(0.95, 1.05, len(tokens)) * std).astype(np.float32)
        factors[tokens < FIRST_WORD] = 0  # Byte and control tokens never reach the top 40.
        return encode(topics()[tokens // TOPIC_SIZE] * factors[:, None], kind, std)

    shape = hidden, vocabulary
    head = Tensor("output.weight", shape, kind, lambda: in_parts(predict))
    return [
        Tensor("token_embd.weight", shape, kind, lambda: in_parts(embed)),
        matrix("output", shape, kind, 1.5) if loud else head,
    ]


def tokenizer(vocabulary: int, splitting: str) -> dict[str, Value]:
    """Every token but the first few is a word of its own."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    tokens = [chr(b) for b in printable] + [chr(256 + i) for i in range(256 - len(printable))]
    control = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    tokens += control + ["Ġw"]
    tokens += [f"Ġw{i}" for i in range(len(tokens), vocabulary)]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": splitting,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if token in control else 1 for token in tokens],
        "tokenizer.ggml.merges": ["Ġ w"],
        "tokenizer.ggml.bos_token_id": 256,
        "tokenizer.ggml.eos_token_id": 258,
    }
