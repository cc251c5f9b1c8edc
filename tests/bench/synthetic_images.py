"""Made-up images, and a vision encoder with random weights in the shapes of the Qwen models'."""

import struct
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from gguf_writer import BF16, F32, Tensor, Value, write_gguf
from synthetic_weights import matrix, vector

LAYERS, HIDDEN, HEADS, INNER_WIDTH, PATCH_SIDE, PLACES_SIDE = 27, 1152, 16, 4304, 16, 48


def png(width: int, height: int, level: Callable[[int, int], int], comment: bytes = b"") -> bytes:
    """A grey image, whose pixel at x, y is level(x, y)."""

    def chunk(data: bytes) -> bytes:
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    rows = (bytes([0, *(level(x, y) % 256 for x in range(width))]) for y in range(height))
    header = b"IHDR" + struct.pack(">IIB4x", width, height, 8)
    chunks = [header, b"tEXtComment\0" + comment, b"IDAT" + zlib.compress(b"".join(rows)), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks))


def encoder_tensors(layers: int, output_width: int) -> Iterator[Tensor]:
    def linear(name: str, columns: int, rows: int) -> list[Tensor]:
        return [matrix(name, (columns, rows), BF16), vector(name, rows, 0.01, ".bias")]

    def norm(name: str) -> list[Tensor]:
        return [vector(name, HIDDEN), vector(name, HIDDEN, 0.01, ".bias")]

    for frame in ("", ".1"):
        filters = matrix("v.patch_embd", (PATCH_SIDE, PATCH_SIDE, 3, HIDDEN), F32, 0.1)
        filters.name += frame
        yield filters
    yield vector("v.patch_embd", HIDDEN, 0.01, ".bias")
    yield matrix("v.position_embd", (HIDDEN, PLACES_SIDE**2), F32, 10)
    for layer in range(layers):
        block = f"v.blk.{layer}."
        yield from norm(block + "ln1")
        yield from linear(block + "attn_qkv", HIDDEN, 3 * HIDDEN)
        yield from linear(block + "attn_out", HIDDEN, HIDDEN)
        yield from norm(block + "ln2")
        yield from linear(block + "ffn_up", HIDDEN, INNER_WIDTH)
        yield from linear(block + "ffn_down", INNER_WIDTH, HIDDEN)
    yield from norm("v.post_ln")
    yield from linear("mm.0", 4 * HIDDEN, 4 * HIDDEN)
    yield from linear("mm.2", 4 * HIDDEN, output_width)


def write_encoder(path: Path, output_width: int, layers: int = LAYERS) -> None:
    metadata: dict[str, Value] = {
        "general.architecture": "clip",
        "clip.projector_type": "qwen3vl_merger",
        "clip.use_gelu": True,
        "clip.vision.block_count": layers,
        "clip.vision.embedding_length": HIDDEN,
        "clip.vision.feed_forward_length": INNER_WIDTH,
        "clip.vision.attention.head_count": HEADS,
        "clip.vision.attention.layer_norm_epsilon": 1e-6,
        "clip.vision.patch_size": PATCH_SIDE,
        "clip.vision.image_size": PLACES_SIDE * PATCH_SIDE,
        "clip.vision.spatial_merge_size": 2,
        "clip.vision.projection_dim": output_width,
        "clip.vision.image_mean": [0.5] * 3,
        "clip.vision.image_std": [0.5] * 3,
    }
    write_gguf(path, metadata, list(encoder_tensors(layers, output_width)))
