"""Widens a GGUF file's quantised weights to float32, so that no activation is quantised."""

import io
import math
import struct

import gguf
import numpy as np

F32, Q2_0 = 0, 42  # The gguf package lacks Q2_0, and so cannot open a file that has it.
STRING, ARRAY = 8, 9
SCALAR_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
ALIGNMENT = 32


def unpack(kind, data, size):
    if kind == Q2_0:
        blocks = np.frombuffer(
            data, [("scale", "<f2", (1, 1)), ("codes", "u1", (16, 1))], size // 64
        )
        return blocks["scale"].astype("f4") * ((blocks["codes"] >> np.arange(0, 8, 2) & 3) - 1)
    weights, length = gguf.GGML_QUANT_SIZES[kind]
    packed = np.frombuffer(data, "u1", size // weights * length)
    return gguf.dequantize(packed, gguf.GGMLQuantizationType(kind))


def widened(model):
    file = io.BytesIO(model)

    def read(layout):
        return struct.unpack(f"<{layout}", file.read(struct.calcsize(f"<{layout}")))

    def skip(kind):
        if kind == ARRAY:
            kind, count = read("IQ")
            for _ in range(count):
                skip(kind)
        else:
            file.read(read("Q")[0] if kind == STRING else SCALAR_BYTES[kind])

    tensor_count, key_count = read("8xQQ")
    for _ in range(key_count):
        skip(STRING)
        skip(*read("I"))
    tensors = []
    for _ in range(tensor_count):
        skip(STRING)
        size = math.prod(read(f"{read('I')[0]}Q"))
        tensors.append((size, file.tell(), *read("IQ")))
    start = file.tell() + -file.tell() % ALIGNMENT

    # The floats go at the end, and the old bytes stay where they are, unused.
    result = bytearray(model)
    for size, entry, kind, offset in tensors:
        if kind == Q2_0 or gguf.GGML_QUANT_SIZES[kind][0] > 1:
            result += bytes(-len(result) % ALIGNMENT)
            struct.pack_into("<IQ", result, entry, F32, len(result) - start)
            result += unpack(kind, model[start + offset :], size).astype("<f4").tobytes()
    return bytes(result)
