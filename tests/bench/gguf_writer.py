"""Writes GGUF files."""

import math
import os
import shutil
import struct
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

F32, Q8_0, Q4_K, Q6_K, IQ3_XXS, IQ4_NL, I32, BF16, MXFP4 = 0, 8, 12, 14, 18, 20, 26, 30, 39
# The weights and the bytes of a block.
BLOCKS = {
    F32: (1, 4),
    I32: (1, 4),
    BF16: (1, 2),
    Q8_0: (32, 34),
    IQ4_NL: (32, 18),
    MXFP4: (32, 17),
    IQ3_XXS: (256, 98),
    Q4_K: (256, 144),
    Q6_K: (256, 210),
}
ALIGNMENT = 32

Value = bool | int | np.int32 | float | str | list[int] | list[float] | list[str] | np.ndarray


@dataclass
class Tensor:
    name: str
    shape: tuple[int, ...]  # The row length first.
    kind: int
    make: Callable[[], Iterable[np.ndarray]]  # Gives the bytes, in pieces.

    def size(self) -> int:
        weights, block_bytes = BLOCKS[self.kind]
        return math.prod(self.shape) // weights * block_bytes


def text(value: str) -> bytes:
    return struct.pack("<Q", len(value.encode())) + value.encode()


def typed(value: Value) -> bytes:
    """An array is stored as uint64."""
    if isinstance(value, np.ndarray):
        return struct.pack("<IIQ", 9, 10, len(value)) + value.astype("<u8").tobytes()
    if isinstance(value, list):
        if isinstance(value[0], str):
            return struct.pack("<IIQ", 9, 8, len(value)) + b"".join(text(str(v)) for v in value)
        kind, code = (6, "f") if isinstance(value[0], float) else (5, "i")
        return struct.pack(f"<IIQ{len(value)}{code}", 9, kind, len(value), *value)
    if isinstance(value, str):
        return struct.pack("<I", 8) + text(value)
    if isinstance(value, np.int32):
        return struct.pack("<Ii", 5, value)
    if isinstance(value, bool):
        return struct.pack("<I?", 7, value)
    return (
        struct.pack("<If", 6, value) if isinstance(value, float) else struct.pack("<II", 4, value)
    )


def write_gguf(
    path: Path, metadata: Mapping[str, Value], tensors: list[Tensor], headers_only: bool = False
) -> None:
    """With `headers_only`, the weights are a hole in the file."""
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(metadata))
    header += b"".join(text(key) + typed(value) for key, value in metadata.items())
    offsets = [0]
    for tensor in tensors:
        shape = struct.pack(f"<I{len(tensor.shape)}Q", len(tensor.shape), *tensor.shape)
        header += text(tensor.name) + shape + struct.pack("<IQ", tensor.kind, offsets[-1])
        offsets.append(offsets[-1] + tensor.size() + -tensor.size() % ALIGNMENT)
    header += bytes(-len(header) % ALIGNMENT)
    size = len(header) + offsets.pop()
    with open(path, "wb") as file:
        file.write(header)
        file.truncate(size)
    if headers_only:
        return
    if shutil.disk_usage(path).free < size:
        raise OSError(f"there is no room for the {size:,} bytes of {path}")
    # Unlike writes, copies into a mapping do not wait for each other.
    weights = np.memmap(path, np.uint8, "r+")
    with ThreadPoolExecutor(os.cpu_count()) as writers:
        jobs = []
        for tensor, offset in zip(tensors, offsets, strict=True):
            rest = weights[len(header) + offset :]
            for piece in tensor.make():
                source = piece.reshape(-1).view(np.uint8)
                jobs.append(writers.submit(np.copyto, rest[: len(source)], source))
                rest = rest[len(source) :]
        for job in jobs:
            job.result()
