"""Widens a GGUF file's Q8_0 and MXFP4 weights to float32, so that no activation is quantised."""

import io
import math
import struct

import numpy as np

F32, Q8_0, MXFP4 = 0, 8, 39
STRING, ARRAY = 8, 9
SCALAR_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
ALIGNMENT = 32
E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()


def q8_0(data, blocks):
    found = np.frombuffer(data, [("scale", "<f2", (1,)), ("codes", "i1", 32)], blocks)
    return found["scale"].astype("f4") * found["codes"]


def mxfp4(data, blocks):
    found = np.frombuffer(data, [("power", "u1", (1,)), ("codes", "u1", 16)], blocks)
    codes = np.hstack([found["codes"] & 15, found["codes"] >> 4])
    return np.exp2(found["power"] - 127.0) * E2M1[codes]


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
        if unpack := {Q8_0: q8_0, MXFP4: mxfp4}.get(kind):
            result += bytes(-len(result) % ALIGNMENT)
            struct.pack_into("<IQ", result, entry, F32, len(result) - start)
            result += unpack(model[start + offset :], size // 32).astype("<f4").tobytes()
    return bytes(result)
