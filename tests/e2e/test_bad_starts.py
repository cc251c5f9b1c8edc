"""A start that cannot work ends quickly, with one message and no process left behind."""

import os
import shlex
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

import pytest
from gguf_parts import as_part
from harness import CPU, FREE_PORTS, REFERENCE, TINY, YOKE, refusal, run_yoke

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 5\n" % (b"0" * 64)


def with_weight_type(model, type_id):
    name = b"token_embd.weight"
    offset = model.index(name) + len(name) + 4 + 2 * 8  # Past the rank and two dimensions.
    return model[:offset] + struct.pack("<I", type_id) + model[offset + 4 :]


DAMAGE = {
    "truncated weights": (lambda model: model[:-1000], "truncated"),
    "truncated header": (lambda model: model[:1000], "truncated"),
    "empty": (lambda _: b"", "empty"),
    "wrong magic": (lambda model: b"JUNK" + model[4:], "GGUF"),
    "absurd count": (lambda model: model[:8] + b"\x7f" * 8 + model[16:], "corrupt"),
    "LFS pointer": (lambda _: LFS_POINTER, "Git LFS pointer"),
    "architecture": (lambda model: model.replace(b"qwen3moe", b"novel123"), "novel123"),
    "weight type": (lambda model: with_weight_type(model, 77), "77"),
    "tokenizer": (lambda model: model.replace(b"gpt2", b"rwkv"), "rwkv"),
    "missing part": (lambda model: as_part(model, 0, 2), "m-00002-of-00002.gguf"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damaged_models(tmp_path_factory, kind):
    damage, message = DAMAGE[kind]
    name = "m-00001-of-00002.gguf" if kind == "missing part" else "m.gguf"
    path = tmp_path_factory.mktemp("damaged") / name
    path.write_bytes(damage(TINY.read_bytes()))
    assert message in refusal("serve", path, *CPU, *FREE_PORTS)


def test_a_tokenizer_with_more_tokens_than_the_embedding_is_warned_of(tmp_path):
    model = bytearray(TINY.read_bytes())
    for name in (b"token_embd.weight", b"output.weight"):
        entry = struct.pack("<Q", len(name)) + name
        struct.pack_into("<Q", model, model.index(entry) + len(entry) + 4 + 8, 511)
    (path := tmp_path / "m.gguf").write_bytes(model)
    log = run_yoke("run", path, *CPU, "--prompt", "Hi", "--max-tokens", 1).stderr
    assert "warning: the tokenizer has 512 tokens, but the embedding has 511 rows" in log


def test_a_missing_model(tmp_path):
    assert "absent.gguf" in refusal("run", tmp_path / "absent.gguf", *CPU, "--prompt", "Hi")
    assert "config.json" in refusal("run", tmp_path, *CPU, "--prompt", "Hi")


def test_a_model_that_may_not_be_read_names_the_fix():
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        program, home = shutil.copy(YOKE, name), Path(name, "a user's $home")
        home.mkdir()
        model = Path(shutil.copy(TINY, home))
        (link := Path(name, "link.gguf")).symlink_to(model)
        for closed, entry in ((home, "x"), (model, "rX")):
            closed.chmod(0)
            user = {"user": 65534} if os.geteuid() == 0 else {}
            result = subprocess.run([program, "plan", link], capture_output=True, text=True, **user)
            closed.chmod(0o755)
            *_, rule, path = shlex.split(result.stderr.partition("sudo setfacl")[2])
            assert result.returncode == 1 and rule.endswith(f":{entry}") and path == str(closed)


def test_a_model_that_does_not_fit():
    line = refusal("serve", REFERENCE / "qwen3moe-quant.gguf", *CPU, *FREE_PORTS, "--ram-mib", 2)
    assert "MiB" in line and "--ram-mib" in line


@pytest.mark.parametrize("option", ["--http", "--grpc"])
def test_a_taken_port_is_found_before_the_model_is_read(server, tmp_path, option):
    taken = server.grpc if option == "--grpc" else server.url.removeprefix("http://")
    other = "--http" if option == "--grpc" else "--grpc"
    line = refusal("serve", tmp_path / "absent.gguf", option, taken, other, "127.0.0.1:0")
    assert taken in line and "in use" in line and option in line


@pytest.mark.parametrize("address", ["8080", "127.0.0.1:99999", "127.0.0.1:http"])
def test_a_bad_address(address):
    assert "HOST:PORT" in refusal("serve", TINY, "--http", address, "--grpc", "127.0.0.1:0")


@pytest.mark.parametrize(
    "option, value",
    [
        ("--split", "diagonal"),
        ("--kv", "int4"),
        ("--speculate", "always"),
        ("--ranks", "many"),
        ("--ranks", "0"),
        ("--context", "-5"),
        ("--parallel", "99999999999"),
    ],
)
def test_unsupported_values(option, value):
    assert f"{option}: {value} is not supported" in refusal("plan", TINY, *CPU, option, value)


@pytest.mark.parametrize(
    "option, value",
    [("--temperature", "-1"), ("--temperature", "nan"), ("--top-p", "1.5"), ("--min-p", "half")],
)
def test_bad_sampling_is_found_before_the_model_is_read(option, value):
    line = refusal("run", "absent.gguf", "--prompt", "Hi", option, value)
    assert f"{option}: {value} is not supported" in line


def test_a_gpu_that_is_not_there():
    assert "GPU" in refusal("plan", TINY, "--devices", "99")


def test_a_prompt_longer_than_the_context():
    line = refusal("run", TINY, *CPU, "--context", 64, "--prompt", "word " * 100)
    assert "context length is 64" in line
