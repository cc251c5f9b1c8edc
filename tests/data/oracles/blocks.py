"""What the scripts here share: blocks of a model in float64 NumPy, with one row for each token."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np

DATA = Path(__file__).resolve().parents[1]
STREAMS, SINKHORN_ITERATIONS, SINKHORN_EPSILON = 4, 20, 1e-6
DRAFT_DEPTH = 3

Top = list[tuple[int, float]]


def sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def log_softmax(x: np.ndarray) -> np.ndarray:
    x = x - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def softmax(x: np.ndarray, axis: int = -1) -> np.ndarray:
    return np.exp(log_softmax(x.swapaxes(axis, -1))).swapaxes(axis, -1)


def best_five(logprobs: np.ndarray) -> Top:
    return [(int(i), round(logprobs[i], 5)) for i in np.argsort(-logprobs)[:5]]


def choose(scores: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """A mask of each row's best scores but for -inf, and the margin of the last over the next."""
    padded = np.hstack([scores, np.full((len(scores), count + 1), -np.inf)])
    ranked = np.sort(padded)
    last, following = ranked[:, -count], ranked[:, -count - 1]
    return scores > following[:, None], np.nan_to_num(last) - following


def compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def write_cases(name: str, cases: list[dict[str, Any]]) -> None:
    lines = ",\n".join(map(compact, cases))
    (DATA / "drafts" / f"{name}.json").write_text(f"[\n{lines}\n]\n")


@dataclass
class Model:
    """A model in reference/."""

    name: str
    epsilon: float
    experts_per_row: int
    routed_scale: float
    swiglu_limit: float = np.inf

    def __post_init__(self) -> None:
        file = gguf.GGUFReader(DATA / "reference" / f"{self.name}.gguf")
        self.weights = {tensor.name: tensor.data.astype(np.float64) for tensor in file.tensors}

    def __getitem__(self, name: str) -> np.ndarray:
        return self.weights[name if name in self.weights else name + ".weight"]

    def norm(self, x: np.ndarray, name: str = "") -> np.ndarray:
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + self.epsilon)
        return x * self[name] if name else x

    def linear(self, x: np.ndarray, name: str) -> np.ndarray:
        return x @ self[name].T + self.weights.get(name + ".bias", 0)

    def swiglu(self, x: np.ndarray, block: str, kind: str = "") -> np.ndarray:
        gate, up, down = (
            self[f"{block}ffn_{part}{kind}"].swapaxes(-1, -2) for part in ("gate", "up", "down")
        )
        gates = np.minimum(x @ gate, self.swiglu_limit)
        return (
            gates * sigmoid(gates) * (x @ up).clip(-self.swiglu_limit, self.swiglu_limit)
        ) @ down

    def feed_forward(
        self, x: np.ndarray, block: str, score: Callable[[np.ndarray], np.ndarray] = sigmoid
    ) -> tuple[np.ndarray, np.ndarray]:
        """Also gives each row's margin between the last chosen expert and the next."""
        if block + "ffn_gate.weight" in self.weights:
            return self.swiglu(x, block), np.ones(len(x))
        scores = score(self.linear(x, block + "ffn_gate_inp"))
        chosen, margins = choose(scores + self[block + "exp_probs_b.bias"], self.experts_per_row)
        shares = scores * chosen
        shares *= self.routed_scale / shares.sum(-1, keepdims=True)
        routed = np.einsum("re,erd->rd", shares, self.swiglu(x, block, "_exps"))
        return routed + self.swiglu(x, block, "_shexp"), margins

    def hyper_connection(
        self, streams: np.ndarray, prefix: str
    ) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
        """The streams' weights in a block's input, and what gives the streams after its output."""
        mixes = self.linear(self.norm(streams.reshape(len(streams), -1)), prefix + "fn")
        mixes *= self[prefix + "scale"].repeat([STREAMS, STREAMS, STREAMS**2])
        pre, post, matrix = np.split(mixes + self[prefix + "base"], [STREAMS, 2 * STREAMS], -1)
        matrix = softmax(matrix.reshape(-1, STREAMS, STREAMS)) + SINKHORN_EPSILON
        for step in range(2 * SINKHORN_ITERATIONS - 1):
            matrix /= matrix.sum(1 + step % 2, keepdims=True) + SINKHORN_EPSILON
        kept = matrix.swapaxes(1, 2) @ streams
        return (
            sigmoid(pre[..., None]) + SINKHORN_EPSILON,
            lambda output: kept + 2 * sigmoid(post[..., None]) * output[:, None],
        )

    @functools.cached_property
    def reference(self) -> dict[str, Any]:
        return json.loads((DATA / "reference" / f"{self.name}.json").read_text())

    def assert_matches_reference(self, hidden: np.ndarray) -> None:
        """`hidden` has passed the final norm."""
        tokens = self.reference["tokens"]
        logprobs = log_softmax(self.linear(hidden, "output"))[range(len(tokens) - 1), tokens[1:]]
        np.testing.assert_allclose(logprobs, self.reference["next_logprob"], atol=1e-3)

    def draft(
        self,
        hidden: np.ndarray,
        block: str,
        layer: Callable[[np.ndarray, str], tuple[np.ndarray, np.ndarray]],
    ) -> tuple[list[Top], float]:
        """Runs an MTP head on the tokens after `hidden`'s rows. Also gives its least margin."""

        def own_or(name: str, usual: str) -> str:
            return block + name if f"{block}{name}.weight" in self.weights else usual

        table = self[own_or("nextn.embed_tokens", "token_embd")]
        embeddings = self.norm(table[self.reference["tokens"]], block + "nextn.enorm")
        previous = np.vstack([np.zeros_like(hidden[0]), hidden])
        tops = []
        for _ in range(DRAFT_DEPTH):
            joined = [embeddings[: len(previous)], self.norm(previous, block + "nextn.hnorm")]
            x, margins = layer(self.linear(np.hstack(joined), block + "nextn.eh_proj"), block)
            last = self.norm(x[-1], block + "nextn.shared_head_norm")
            logits = self.linear(last, own_or("nextn.shared_head_head", "output"))
            tops.append(best_five(log_softmax(logits)))
            previous = np.vstack([previous, last])
        return tops, margins[-DRAFT_DEPTH:].min()
