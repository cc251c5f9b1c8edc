"""Cuts trained models down to some tens of megabytes: python tests/e2e/trained_cuts.py FOLDER

Random weights have no outliers. A cut writes poor text, but it keeps the layers, heads, experts
and neurons that give a trained model its massive activations, and is easy to copy around.
"""

import json
import struct
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

HEAD_DIM = 64
VOCABULARY = 1024  # A BPE vocabulary begins with the bytes, and goes on with the commonest merges.


@dataclass
class Cut:
    model: str
    layers: list[int]
    kv_heads: int
    neurons: int  # Of each feed-forward block or expert.
    # Without the later layers, the logits lie far too wide apart, and so would their errors. This
    # power of two brings them back to about the whole model's size.
    logit_scale: float
    experts: int = 0


CUTS = {
    "smollm2": Cut("HuggingFaceTB/SmolLM2-135M-Instruct", [0, 1, 2, 8, 9, 10, 11], 3, 384, 1 / 4),
    "granite": Cut(
        "ibm-granite/granite-3.1-1b-a400m-instruct", [0, 1, 2, 3, 4, 5], 4, 32, 1 / 8, 16
    ),
}


def read_tensors(path):
    """The bits of a safetensors file's BF16 tensors."""
    data = np.memmap(path, np.uint8, "r")
    (length,) = struct.unpack("<Q", data[:8])
    header = json.loads(bytes(data[8 : 8 + length]))
    header.pop("__metadata__", None)
    assert all(entry["dtype"] == "BF16" for entry in header.values())
    return {
        name: data[8 + length :][slice(*entry["data_offsets"])].view("<u2").reshape(entry["shape"])
        for name, entry in header.items()
    }


def write_tensors(path, tensors):
    header, end = {}, 0
    for name, bits in tensors.items():
        offsets = [end, end := end + bits.nbytes]
        header[name] = {"dtype": "BF16", "shape": bits.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    body = b"".join(bits.tobytes() for bits in tensors.values())
    path.write_bytes(struct.pack("<Q", len(text)) + text + body)


def floats(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


def peaks(bits, axis):
    return np.abs(floats(bits)).max(axis)


def strongest(count, strengths):
    return np.sort(np.argsort(-strengths, stable=True)[..., :count])


def cut_attention(layer, kv_heads):
    names = [f"self_attn.{part}_proj.weight" for part in "qkvo"]
    hidden = layer[names[0]].shape[1]
    groups = len(layer[names[1]]) // HEAD_DIM
    q, k, v = (layer[name].reshape(groups, -1, hidden) for name in names[:3])
    o = layer[names[3]].reshape(hidden, groups, -1)
    kept = strongest(kv_heads, peaks(v, (1, 2)) * peaks(o, (0, 2)))
    parts = [
        *(bits[kept].reshape(-1, hidden) for bits in (q, k, v)),
        o[:, kept].reshape(hidden, -1),
    ]
    return dict(zip(names, parts, strict=True))


def neuron_strengths(gate, up, down):
    """The matrices may be stacks of experts'."""
    return peaks(gate, -1) * peaks(up, -1) * peaks(down, -2)


def cut_neurons(count, gate, up, down):
    kept = strongest(count, neuron_strengths(gate, up, down))
    gate, up = (np.take_along_axis(bits, kept[..., None], -2) for bits in (gate, up))
    return gate, up, np.take_along_axis(down, kept[..., None, :], -1)


def cut_feed_forward(layer, cut):
    if cut.experts == 0:
        names = [f"mlp.{part}_proj.weight" for part in ("gate", "up", "down")]
        return dict(zip(names, cut_neurons(cut.neurons, *map(layer.get, names)), strict=True))
    parts = ("router.layer", "input_linear", "output_linear")
    names = [f"block_sparse_moe.{part}.weight" for part in parts]
    router, gate_and_up, down = map(layer.get, names)
    gate, up, down = cut_neurons(cut.neurons, *np.split(gate_and_up, 2, 1), down)
    kept = strongest(cut.experts, neuron_strengths(gate, up, down).max(1))
    stacks = (router, np.concatenate([gate, up], 1), down)
    return {name: bits[kept] for name, bits in zip(names, stacks, strict=True)}


def cut_tokenizer(tokenizer):
    model = tokenizer["model"]
    vocabulary = {token: id_ for token, id_ in model["vocab"].items() if id_ < VOCABULARY}
    pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
    merges = [pair for pair in pairs if {*pair, "".join(pair)} <= vocabulary.keys()]
    added = [token for token in tokenizer["added_tokens"] if token["id"] < VOCABULARY]
    cut = {"model": model | {"vocab": vocabulary, "merges": merges}, "added_tokens": added}
    return tokenizer | cut


def write_cut(cut, folder):
    from huggingface_hub import hf_hub_download  # Only the cutting needs it.

    def read_json(name):
        return json.loads(Path(hf_hub_download(cut.model, name)).read_bytes())

    whole = read_tensors(hf_hub_download(cut.model, "model.safetensors"))
    tensors = {name: bits for name, bits in whole.items() if not name.startswith("model.layers.")}
    tensors["model.embed_tokens.weight"] = whole["model.embed_tokens.weight"][:VOCABULARY]
    norm = floats(whole["model.norm.weight"]) * cut.logit_scale
    tensors["model.norm.weight"] = (norm.view(np.uint32) >> 16).astype("<u2")
    for index, layer in enumerate(cut.layers):
        prefix = f"model.layers.{layer}."
        own = {n.removeprefix(prefix): bits for n, bits in whole.items() if n.startswith(prefix)}
        for name, bits in (
            own | cut_attention(own, cut.kv_heads) | cut_feed_forward(own, cut)
        ).items():
            tensors[f"model.layers.{index}.{name}"] = bits
    config = read_json("config.json")
    group = config["num_attention_heads"] // config["num_key_value_heads"]
    config |= {"num_local_experts": cut.experts} if cut.experts else {}
    config |= {
        "num_attention_heads": group * cut.kv_heads,
        "num_key_value_heads": cut.kv_heads,
        "head_dim": HEAD_DIM,
        "num_hidden_layers": len(cut.layers),
        "intermediate_size": cut.neurons,
        "vocab_size": VOCABULARY,
    }
    folder.mkdir(parents=True, exist_ok=True)
    write_tensors(folder / "model.safetensors", tensors)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(cut_tokenizer(read_json("tokenizer.json"))))
    return folder


if __name__ == "__main__":
    for name, each in CUTS.items():
        print(write_cut(each, Path(sys.argv[1]) / name))
