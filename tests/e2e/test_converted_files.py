"""The reference models, rewritten with what llama.cpp's converter puts into some files."""

import json

import numpy as np
import pytest
from harness import CPU, REFERENCE, Server
from scoring import EIGHT_BIT_NEAR_TIES, F16_CACHE, assert_close, decode, score

gguf = pytest.importorskip("gguf")

NVFP4 = gguf.GGMLQuantizationType.NVFP4
F8_E4M3 = 43  # The gguf package lacks it.
# The values of the codes without a sign.
E4M3 = np.array([(i % 8 + 8 * (i > 7)) * 2.0 ** (max(i // 8, 1) - 10) for i in range(127)])
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
PROJECTIONS = ("attn_", "ffn_gate_e", "ffn_gate_s", "ffn_up", "ffn_down", "ssm_out", "ssm_alpha")
SMALL = [*CPU, "--context", 256]
# With all experts and all keys, rounding has no near tie to tip.
NO_CHOICES = {"expert_used_count": 8, "attention.indexer.top_k": 256}


def rewrite(name, path, add_tensor=gguf.GGUFWriter.add_tensor, lists=(), changes=None):
    reader = gguf.GGUFReader(REFERENCE / f"{name}.gguf")
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            value = (changes or {}).get(key.partition(".")[2], field.contents())
            writer.add_key_value(key, value, *field.types)
    for key, values in lists:
        writer.add_array(key, values)
    for tensor in reader.tensors:
        add_tensor(writer, tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def nearest(table, values):
    return np.searchsorted((table[1:] + table[:-1]) / 2, np.abs(values)).astype(np.uint8)


def to_fp8(values):
    """The type, the bytes and their values."""
    codes, signs = nearest(E4M3, values), np.signbit(values)
    stored = (codes | signs.astype(np.uint8) << 7).view(np.int8)
    return F8_E4M3, stored, E4M3[codes] * (1 - 2 * signs)


def to_nvfp4(values):
    groups = values.reshape(-1, 4, 16)
    scales = np.maximum(nearest(E4M3, np.abs(groups).max(-1) / E2M1[-1]), 1)
    codes = nearest(E2M1, groups / E4M3[scales, None]) | np.signbit(groups).astype(np.uint8) << 3
    blocks = np.hstack([scales, (codes[..., :8] | codes[..., 8:] << 4).reshape(-1, 32)])
    stored = blocks.reshape(*values.shape[:-1], -1)
    return NVFP4, stored, gguf.dequantize(stored, NVFP4)


def rounding(kind, widens):
    """Adds tensors as `kind` with their scales, or with the same values as float32."""

    def add_tensor(writer, name, data):
        is_projection = name.split(".", 2)[-1].startswith(PROJECTIONS) and data.ndim > 1
        if not is_projection and name not in ("output.weight", "per_layer_token_embd.weight"):
            return writer.add_tensor(name, data)
        is_fp4 = kind == NVFP4 and data.shape[-1] % 64 == 0
        most = E4M3[-1] * (E2M1[-1] if is_fp4 else 1)
        scales = np.abs(data).max((-2, -1), keepdims=True).astype("f4") / np.float32(most)
        stored_kind, stored, values = (to_nvfp4 if is_fp4 else to_fp8)(data / scales)
        if widens:
            return writer.add_tensor(name, (values * scales).astype("f4"))
        for suffix in (".scale", ".input_scale"):
            writer.add_tensor(name.replace(".weight", suffix), scales.reshape(-1))
        return writer.add_tensor(name, stored, raw_dtype=stored_kind)

    return add_tensor


@pytest.mark.parametrize("name", ["qwen35moe", "qwen4exp-unmerged"])
@pytest.mark.parametrize(
    "kind, limits", [(F8_E4M3, F16_CACHE), (NVFP4, EIGHT_BIT_NEAR_TIES)], ids=["fp8", "nvfp4"]
)
def test_scaled_weights_equal_their_float32_values(tmp_path, name, kind, limits):
    tokens = json.loads((REFERENCE / f"{name}.json").read_text())["tokens"][:200]
    results = []
    for widens in (False, True):
        path = rewrite(
            name, tmp_path / f"{widens}.gguf", rounding(kind, widens), changes=NO_CHOICES
        )
        with Server(path, *SMALL, "--ranks", 1 if widens else 2) as server:
            results.append(score(server, tokens)["token_logprobs"][1:])
    assert_close(*results, limits)


def test_a_suppressed_token_is_never_drawn(tmp_path):
    greedy = json.loads((REFERENCE / "gemma4.json").read_text())["greedy"]
    favourite = greedy["tokens"][0]
    lists = [("tokenizer.ggml.suppress_tokens", [favourite, 1 << 20])]
    with Server(rewrite("gemma4", tmp_path / "model.gguf", lists=lists), *SMALL) as server:
        for bias in ({}, {favourite: 100}):
            assert favourite not in decode(server, greedy["prompt"], 8, logit_bias=bias)[0]
