"""What `yoke` learns of a hub's models from their headers alone."""

import json
import re
import struct

import gguf
import pytest
from mock_hub import DATA, REPOSITORY, MockHub

# Its RoPE table is a tensor, and zeros in its place would be refused.
LLAMA = (DATA / "reference/llama.gguf").read_bytes()
QWEN = (DATA / "reference/qwen3moe.gguf").read_bytes()
UNKNOWN = QWEN.replace(b"qwen3moe", b"novelnet")
RUN = ["--prompt", "Hi", "--max-tokens", 1, "--context", 256]


def fetched_bytes(hub):
    return sum(size for _, size in hub.parts)


def in_parts(model, folder, **extra):
    """The model as a split one, by the names of the parts. The first has no tensors."""
    reader = gguf.GGUFReader(model)
    architecture = reader.fields["general.architecture"].contents()
    options = {"split_max_tensors": 12, "small_first_shard": True}
    writer = gguf.GGUFWriter(folder / "M-F16.gguf", architecture, **options)
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            writer.add_key_value(name, field.contents(), *field.types)
    for key, value in extra.items():
        writer.add_string(f"general.{key}", value)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return {f"F16/{path.name}": path.read_bytes() for path in sorted(folder.glob("M-F16-*"))}


def layout(done):
    assert done.returncode == 0, done.stderr
    (rank,) = json.loads(done.stdout)["ranks"]
    return rank["layers"], rank["memory"]["weight_bytes"]


@pytest.mark.parametrize("name", ["llama", "deepseek4", "gemma4"])
def test_a_plan_needs_only_the_header(yoke, hub, tmp_path, name):
    path = DATA / f"reference/{name}.gguf"
    hub.files = {"M-F16.gguf": path.read_bytes()}
    options = ["--json", "--ranks", 1, "--context", 256]
    assert layout(yoke("plan", REPOSITORY, *options)) == layout(yoke("plan", path, *options))
    assert not hub.downloads and fetched_bytes(hub) < 40_000
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("fault", ["", "redirects", "ignores ranges", "breaks", "limits"])
def test_a_long_header_in_parts_comes_from_any_server(yoke, hub, tmp_path, fault):
    hub.files = in_parts(DATA / "reference/llama.gguf", tmp_path, description="long " * 60_000)
    assert len(hub.files) > 2
    hub.needs_ranges = True
    hub.honours_ranges = fault != "ignores ranges"
    hub.most_bytes = 20_000 if fault == "breaks" else None
    hub.rate_limits = {"/resolve/": [{"Retry-After": 1}] * (fault == "limits")}
    if fault == "redirects":
        hub.token, hub.storage = "made-up", MockHub()
        hub.storage.files = hub.files
    done = yoke("plan", REPOSITORY + ":F16", HF_TOKEN="made-up")
    assert done.returncode == 0, done.stderr
    assert not hub.downloads and ("waits 1 s" in done.stderr) == (fault == "limits")
    if hub.storage:
        assert hub.storage.authorizations == {None} and not hub.storage.downloads
        hub.storage.close()


@pytest.mark.parametrize(
    "model, reason",
    [
        (UNKNOWN, 'owner/model/M-F16.gguf: unknown architecture "novelnet"'),
        (QWEN.replace(b"blk.1.attn_norm", b"blk.1.attn_form"), 'attn_norm.weight" is missing'),
        (QWEN.replace(b"\5\0\0\0\0\0\0\0qwen2", b"\5\0\0\0\0\0\0\0novel"), '"novel"'),
        (QWEN[:-100], "the file is truncated"),
        (b"<html>" + bytes(1 << 20), "not a GGUF file"),
        (b"GGUF" + struct.pack("<IQQ", 3, 1 << 60, 0) + bytes(1 << 20), "corrupt"),
    ],
    ids=["architecture", "tensor", "tokenizer", "truncated", "page", "count"],
)
def test_a_model_that_cannot_run_is_not_downloaded(yoke, hub, model, reason):
    hub.files = {"M-F16.gguf": model}
    done = yoke("run", REPOSITORY, *RUN)
    assert done.returncode == 1 and reason in done.stderr and "yoke-headers" not in done.stderr
    assert not hub.downloads and fetched_bytes(hub) < 40_000


def test_a_checkpoints_tensors_are_checked_before_its_download(yoke, hub):
    entry = {"dtype": "F8_E4M3", "shape": [1 << 20], "data_offsets": [0, 1 << 20]}
    header = json.dumps({"__metadata__": {"note": "long " * 20_000}, "w": entry}).encode()
    config = {"model_type": "llama", "num_hidden_layers": 1, "max_position_embeddings": 256}
    config |= {"hidden_size": 64, "num_attention_heads": 1, "intermediate_size": 64}
    config |= {"vocab_size": 512, "rms_norm_eps": 1e-5, "rope_theta": 1e4}
    hub.files = {"config.json": json.dumps(config).encode(), "tokenizer.json": b"{}"}
    hub.files["model.safetensors"] = struct.pack("<Q", len(header)) + header + bytes(1 << 20)
    done = yoke("run", REPOSITORY, *RUN)
    assert done.returncode == 1 and 'unsupported weight type "F8_E4M3"' in done.stderr
    assert "model.safetensors" not in dict(hub.downloads) and fetched_bytes(hub) < 200_000


def choices_in(log):
    return re.findall(r"^yoke:   (\S+) +([\d.]+ .B)  (.*)$", log, re.MULTILINE)


@pytest.mark.parametrize("usual", ["Q4_K_M", "Q3_K_M"])
def test_the_choices_come_with_their_sizes_and_speeds(yoke, hub, usual):
    hub.files = {f"M-{usual}.gguf": QWEN.ljust(3_000_000, b"\0")}
    hub.files |= {"M-Q6_K.gguf": LLAMA.ljust(4_000_000, b"\0")}
    hub.files |= {"M-Q2_K.gguf": UNKNOWN.ljust(2_000_000, b"\0")}
    hub.files |= {"M-BF16-00001-of-00002.gguf": QWEN, "dflash-M-Q8_0.gguf": QWEN}
    done = yoke("plan", REPOSITORY)
    assert done.returncode == (0 if usual == "Q4_K_M" else 1)
    names, sizes, remarks = zip(*choices_in(done.stderr), strict=True)
    assert (names, sizes) == (("Q2_K", usual, "Q6_K"), ("2.0 MB", "3.0 MB", "4.0 MB"))
    assert remarks[0].startswith('unknown architecture "novelnet"')
    assert all(re.match(r"predicted to decode at [1-9]\d* tokens/s", r) for r in remarks[1:])
    assert not hub.downloads


def test_only_a_first_start_lists_the_choices(yoke, hub):
    hub.files = {"M-Q4_K_M.gguf": QWEN, "M-Q8_0.gguf": LLAMA}
    first = yoke("run", REPOSITORY, *RUN)
    assert first.returncode == 0 and len(choices_in(first.stderr)) == 2
    hub.parts.clear()
    assert yoke("run", REPOSITORY, *RUN).returncode == 0
    assert hub.downloads == [("M-Q4_K_M.gguf", 0)] and not hub.parts


def test_a_gated_file_asks_for_a_token(yoke, hub):
    hub.files = {"M-F16.gguf": QWEN}
    hub.storage = MockHub()
    hub.storage.token = "made-up"
    assert "set HF_TOKEN" in yoke("plan", REPOSITORY).stderr
    hub.storage.close()
