"""Model files that change while they are served."""

import contextlib
import mmap
import os
import shutil
import signal
import subprocess
import threading

import pytest
from gguf_parts import EMPTY_GGUF, as_part
from harness import CPU, REFERENCE, TINY, Server, error_lines, wait_until
from huggingface_hub import hf_hub_download
from test_tiers import QUANT, least_ram_mib

REQUEST = {"prompt": [5, 6, 7, 8], "max_tokens": 12, "temperature": 0, "return_token_ids": True}
SMALL = [*CPU, "--ranks", 1, "--context", 256, "--parallel", 1]


def other_weights(path):
    """The same header and size."""
    data = path.read_bytes()
    return data[: len(data) // 2].ljust(len(data), b"\0")


def overwrite(path):
    """As `cp -p` or `rsync --inplace` would, with the old times."""
    facts, data = path.stat(), other_weights(path)
    with path.open("r+b") as file:
        file.write(data)
    os.utime(path, ns=(facts.st_atime_ns, facts.st_mtime_ns))


def write_through_a_mapping(path):
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        mapping[:] = other_weights(path)


def truncate(path):
    os.truncate(path, 16)


def replace(path):
    new = path.with_suffix(".new")
    new.write_bytes(other_weights(path))
    shutil.copystat(path, new)
    new.rename(path)


def touch(path):
    subprocess.run(["touch", path], check=True)
    os.utime(path, (0, 0))
    path.chmod(0o600)
    os.link(path, path.with_suffix(".link"))


def copy(path, folder):
    return shutil.copyfile(path, folder / path.name)


def tokens(server):
    return server.choice(**REQUEST)["token_ids"]


def kill_worker(server):
    os.kill(server.workers()[0], signal.SIGKILL)


def assert_ends_naming(server, path):
    assert server.process.wait(60) == 1
    (line,) = error_lines(server.log)
    assert f"{path}: the file has been" in line and "restarting" not in server.log


@contextlib.contextmanager
def reading_its_file(reader, folder):
    if reader == "file tier":
        path = copy(QUANT, folder)
        options = [*SMALL, "--ram-mib", least_ram_mib(*SMALL) + 1]
    else:
        path, options = copy(REFERENCE / "qwen4exp.gguf", folder), SMALL
    with Server(path, *options) as server:
        yield server, path


@pytest.mark.parametrize("change", [overwrite, write_through_a_mapping, truncate])
@pytest.mark.parametrize("reader", ["file tier", "n-gram table"])
def test_no_reply_comes_from_mixed_weights(tmp_path, reader, change):
    with reading_its_file(reader, tmp_path) as (server, path):
        expected = tokens(server)
        writer = threading.Timer(0.05, change, [path])
        writer.start()
        with contextlib.suppress(OSError):  # The server may have gone.
            while (reply := server.post(REQUEST)).status_code == 200:
                assert reply.json()["choices"][0]["token_ids"] == expected
        writer.join()
        assert_ends_naming(server, path)


def test_a_touch_is_no_change(tmp_path):
    with reading_its_file("file tier", tmp_path) as (server, path):
        expected = tokens(server)
        touch(path)
        assert tokens(server) == expected
        kill_worker(server)
        wait_until(lambda: "requests resume" in server.log, 60)
        assert tokens(server) == expected


def test_ranks_keep_a_file_that_is_replaced(tmp_path):
    with reading_its_file("file tier", tmp_path) as (server, path):
        expected = tokens(server)
        replace(path)
        assert tokens(server) == expected
        kill_worker(server)
        assert_ends_naming(server, path)


def split_model(folder):
    parts = [folder / f"model-0000{number}-of-00002.gguf" for number in (1, 2)]
    for index, content in enumerate((TINY.read_bytes(), EMPTY_GGUF)):
        parts[index].write_bytes(as_part(content, index, 2))
    return parts


def first_part(folder):
    parts = split_model(folder)
    return parts[0], [parts[0]]


def second_part(folder):
    parts = split_model(folder)
    return parts[1], [parts[0]]


def draft_head(folder):
    head = copy(REFERENCE.parent / "drafts/mtp-qwen4exp.gguf", folder)
    return head, [REFERENCE / "qwen4exp.gguf", "--speculate", "on", "--mtp", head]


def encoder(folder):
    mmproj = copy(REFERENCE.parent / "images/mmproj-F16.gguf", folder)
    return mmproj, [REFERENCE.parent / "images/qwen35moe.gguf", "--mmproj", mmproj]


@pytest.mark.parametrize(
    "kind, change",
    [(first_part, overwrite), (second_part, replace), (draft_head, truncate), (encoder, overwrite)],
)
def test_loaded_weights_outlast_their_file_but_are_not_loaded_again(tmp_path, kind, change):
    path, model = kind(tmp_path)
    with Server(*model, *SMALL) as server:
        expected = tokens(server)
        change(path)
        assert tokens(server) == expected
        kill_worker(server)
        assert_ends_naming(server, path)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_checkpoint_is_not_loaded_again_once_a_link_leads_elsewhere(tmp_path, name):
    for file in ("config.json", "tokenizer.json", "model.safetensors"):
        (tmp_path / file).symlink_to(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", file))
    with Server(tmp_path, *SMALL) as server:
        (tmp_path / name).unlink()
        (tmp_path / name).symlink_to(TINY)
        kill_worker(server)
        assert_ends_naming(server, tmp_path / name)
