"""What the shapes share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from gguf_writer import F32, Q8_0, Tensor, Value
from synthetic_weights import first_half, matrix, vector


@dataclass
class Options:
    layers: int
    vocabulary: int
    loud: bool
    table_rows: int  # For each head of an n-gram table.
    draft_head: bool = False
    experts: int = 512  # At most, in the shapes that follow it.

    def blocks(self) -> int:
        return self.layers + self.draft_head

    def attends(self, layer: int) -> bool:
        """In a hybrid model, every fourth layer does, and so does the draft head's."""
        return layer % 4 == 3 or layer == self.layers


@dataclass
class Shape:
    architecture: str
    splitting: str
    layers: int
    vocabulary: int
    settings: Callable[[Options], dict[str, Value]]
    tensors: Callable[[Options], Iterator[Tensor]]
    has_draft_head: bool = False


def experts(block: str, hidden: int, width: int, count: int, up: int, down: int) -> list[Tensor]:
    return [
        matrix(block + "ffn_gate_exps", (hidden, width, count), up),
        matrix(block + "ffn_up_exps", (hidden, width, count), up),
        matrix(block + "ffn_down_exps", (width, hidden, count), down, 0.277),
    ]


def shared_expert(block: str, hidden: int, width: int, up: int) -> list[Tensor]:
    return [
        matrix(block + "ffn_gate_shexp", (hidden, width), up),
        matrix(block + "ffn_up_shexp", (hidden, width), up),
        matrix(block + "ffn_down_shexp", (width, hidden), Q8_0, 0.064),
    ]


def draft_head(options: Options, hidden: int) -> Iterator[Tensor]:
    if options.draft_head:
        block = f"blk.{options.layers}.nextn."
        yield from (vector(f"{block}{name}norm", hidden) for name in ("e", "h", "shared_head_"))
        yield first_half(block + "eh_proj", hidden)


def hyper_connection(prefix: str, hidden: int, mixes: int = 24, scales: int = 3) -> list[Tensor]:
    return [
        matrix(prefix + "fn", (4 * hidden, mixes), F32, 0.5),
        vector(prefix + "base", mixes, 0),
        vector(prefix + "scale", scales),
    ]


def usual_settings(
    hidden: int, heads: tuple[int, int, int], routing: tuple[int, int, int] | None = None
) -> dict[str, Value]:
    keys = "expert_used_count", "expert_count", "expert_feed_forward_length"
    return {
        "context_length": 262144,
        "embedding_length": hidden,
        "attention.head_count": heads[0],
        "attention.head_count_kv": heads[1],
        "attention.key_length": heads[2],
        "attention.value_length": heads[2],
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e7,
        **(dict(zip(keys, routing, strict=True)) if routing else {}),
    }
