"""Makes a whole GGUF file into a part of a split one."""

import struct

EMPTY_GGUF = b"GGUF" + struct.pack("<IQQ", 3, 0, 0) + bytes(8)


def as_part(model, index, count):
    (keys,) = struct.unpack_from("<Q", model, 16)

    def entry(key, layout, *values):
        return struct.pack("<Q", len(key)) + key + struct.pack(layout, *values)

    added = entry(b"split.no", "<IH", 2, index) + entry(b"split.count", "<IH", 2, count)
    padding = b"p" * (-(len(added) + 13) % 32 + 32)  # Keeps the weights aligned.
    added += entry(padding, "<IB", 0, 0)
    return model[:16] + struct.pack("<Q", keys + 3) + added + model[24:]
