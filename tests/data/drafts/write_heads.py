#!/usr/bin/env python3
"""Writes this folder's mtp- files, with the tensors and settings of llama.cpp's converter.

A head's layer is made of the reference model's own blocks, and the rest is drawn at random.
"""

from pathlib import Path
from typing import Any

import gguf
import numpy as np

HERE = Path(__file__).resolve().parent
BLOCK, HIDDEN = "blk.4.", 64
rng = np.random.default_rng(1)


def norm(width: int) -> np.ndarray:
    return rng.uniform(0.5, 1.5, width).astype(np.float32)


def matrix(rows: int, columns: int, kind: type = np.float16) -> np.ndarray:
    return (rng.standard_normal((rows, columns)) / columns**0.5).astype(kind)


def write(
    name: str,
    renamed: dict[str, str],
    drawn: dict[str, np.ndarray],
    changes: dict[str, Any],
    folder: str = "reference",
) -> None:
    """`renamed` maps the starts of names. A change of None drops the settings that start so."""
    model = gguf.GGUFReader(HERE.parent / folder / f"{name}.gguf")
    suffix = "" if folder == "reference" else f"-{folder}"
    writer = gguf.GGUFWriter(HERE / f"mtp-{name}{suffix}.gguf", name)
    changes = {f"{name}.{key}": value for key, value in {"block_count": 5, **changes}.items()}
    dropped = ("GGUF.", "general.architecture", *(k for k, v in changes.items() if v is None))
    for key, field in model.fields.items():
        if not key.startswith(dropped):
            writer.add_key_value(key, changes.get(key, field.contents()), *field.types)
    writer.add_nextn_predict_layers(1)
    for tensor in model.tensors:
        for old, new in {"token_embd.": "token_embd.", "output.": "output.", **renamed}.items():
            if tensor.name.startswith(old):
                own = new + tensor.name.removeprefix(old)
                writer.add_tensor(own, tensor.data, raw_dtype=tensor.tensor_type)
    joining = {"eh_proj": matrix(HIDDEN, 2 * HIDDEN), "enorm": norm(HIDDEN)}
    for key, values in {**{f"{BLOCK}nextn.{k}": v for k, v in joining.items()}, **drawn}.items():
        writer.add_tensor(f"{key}.weight", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_for_flash_next(folder: str) -> None:
    write(
        "qwen4exp",
        {"blk.3.": BLOCK},
        {
            BLOCK + "nextn.hnorm": norm(4 * HIDDEN),
            BLOCK + "nextn.hc_head_norm": 2 * norm(4 * HIDDEN),
            BLOCK + "nextn.hc_head_down": matrix(16, 4 * HIDDEN),
            BLOCK + "nextn.hc_head_up": matrix(4 * HIDDEN, 16),
        },
        {
            "attention.recurrent_layers": [True, True, True, False, False],
            "attention.compress_ratios": [0, 0, 0, 4, 4],
            "ple.": None,
            "embedding_length_per_layer_input": None,
        },
        folder,
    )


write_for_flash_next("reference")
write(
    "deepseek4",
    {
        **{f"blk.0.{part}": BLOCK + part for part in ("attn_", "hc_")},
        **{f"blk.2.{part}": BLOCK + part for part in ("ffn_", "exp_")},
        **{part: part for part in ("output_norm.", "output_hc_base.", "output_hc_scale.")},
    },
    {
        BLOCK + "nextn.hnorm": norm(HIDDEN),
        BLOCK + "nextn.shared_head_norm": norm(HIDDEN),
        "output_hc_fn": matrix(4, 4 * HIDDEN, np.float32),
    },
    {"swiglu_clamp_exp": [1.5] * 5, "swiglu_clamp_shexp": [1.5] * 5},
)
write_for_flash_next("images")
