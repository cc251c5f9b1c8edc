"""Conversations in --conversation-dir, through restarts, other splits, kills and damage."""

import contextlib
import itertools
import os
import random
import resource
import shutil
import signal
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from harness import CPU, REFERENCE, ROOT, TINY, Server, frozen, refusal, wait_until
from scoring import (
    EIGHT_BIT_NEAR_TIES,
    F16_CACHE,
    REFERENCE_LIMITS,
    assert_replies_follow,
    assert_replies_score_alike,
)
from test_conversation_cache import text, turn
from test_families import LIMITS
from test_images import ask, cached, serve, stripes, user

HYBRID = REFERENCE / "qwen35moe.gguf"
FAMILIES = REFERENCE_LIMITS | LIMITS
ONE = [*CPU, "--ranks", 1]
TENSOR = [*CPU, "--ranks", 2, "--split", "tensor"]
KILLS = int(os.environ.get("YOKE_KILLS", "8"))


def start(folder, model=HYBRID, ranks=ONE, *options):
    sizes = ["--context", 1024, "--parallel", 1]
    return Server(model, *ranks, *sizes, "--conversation-dir", folder, *options)


def disk(server, field):
    status = server.request("GET", "/status").json()["disk"]
    return int(status[field])


def await_writes(server):
    wait_until(lambda: disk(server, "pending_nodes") == 0)


def open_conversation(server, seed):
    """Returns the next turn's prompt, whose first 203 tokens the server has computed."""
    _, (reply, _) = turn(server, text(200, seed))
    return text(200, seed) + reply + text(9, seed)


def resumable(server):
    """Of such a prompt. Without recurrent state, only full pages are stored."""
    return 203 if server.status()["plan"]["has_state"] else 192


def cold(server, prompt, count):
    hits, reply = turn(server, prompt, count, cache_salt=f"{random.random()}")
    assert hits == 0
    return reply


def assert_resumes_exactly(server, prompt):
    assert turn(server, prompt, 20) == (resumable(server), cold(server, prompt, 20))


def assert_resumes_closely(server, prompt, limits, agree=assert_replies_score_alike):
    hits, reply = turn(server, prompt, 100)
    assert hits == resumable(server)
    agree(server, [prompt], [reply], limits)


@pytest.mark.parametrize(
    "name, kv",
    [(name, "f16") for name in FAMILIES] + [(name, "int8") for name in ("qwen4exp", "gpt-oss")],
)
def test_every_family_resumes_after_a_restart_with_any_ranks(tmp_path, name, kv):
    """To the bit, but that another tensor split rounds its sums differently."""
    model, options = REFERENCE / f"{name}.gguf", ["--kv", kv]
    limits = F16_CACHE if kv == "f16" and FAMILIES[name] is F16_CACHE else EIGHT_BIT_NEAR_TIES
    with start(tmp_path, model, TENSOR, *options) as server:
        of_tensor = [open_conversation(server, seed) for seed in (1, 2)]
    with start(tmp_path, model, ONE, *options) as server:
        assert_resumes_closely(server, of_tensor[0], limits)
        of_one = [open_conversation(server, seed) for seed in (3, 4)]
    with start(tmp_path, model, [*CPU, "--ranks", 2, "--split", "layer"], *options) as server:
        assert_resumes_exactly(server, of_one[0])
    with start(tmp_path, model, TENSOR, *options) as server:
        assert_resumes_exactly(server, of_tensor[1])
        assert_resumes_closely(server, of_one[1], limits)
        assert "warning" not in server.log


@pytest.mark.parametrize(
    "ranks",
    [
        [*CPU, "--ranks", 3, "--split", "tensor"],
        [*CPU, "--ranks", 2, "--split", "expert"],
        [*ONE, "--expert-cache-slots", 6, "--speculate", "on"],
    ],
    ids=["uneven", "expert", "offloaded"],
)
def test_other_plans_resume_too(tmp_path, ranks):
    model = REFERENCE / "qwen4exp.gguf"
    with start(tmp_path, model, ranks) as server:
        prompt = open_conversation(server, 1)
    with start(tmp_path, model, TENSOR) as server:
        assert_resumes_closely(server, prompt, F16_CACHE)
        prompt = open_conversation(server, 2)
    with start(tmp_path, model, ranks) as server:
        assert_resumes_closely(server, prompt, F16_CACHE)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "qwen4exp"])
def test_conversations_move_between_gpu_splits(tmp_path, name):
    """llama has the fused attention kernel's layout, and qwen4exp the general one's and state."""
    model = REFERENCE / f"{name}.gguf"
    with start(tmp_path, model, ["--devices", "0,0", "--split", "tensor"]) as server:
        prompt = open_conversation(server, 1)
    offloads = ["--expert-cache-slots", 6] * (name != "llama")
    with start(tmp_path, model, ["--devices", "0"], *offloads) as server:
        assert_resumes_closely(server, prompt, F16_CACHE, assert_replies_follow)
        assert "warning" not in server.log


def test_version_1_files_still_open(tmp_path):
    """The folder holds what a request for text(70, 1) left, less the checkpoint after its end."""
    folder = shutil.copytree(ROOT / "tests/data/conversations-v1", tmp_path / "folder")
    for path in folder.iterdir():
        data = path.read_bytes()
        magic, version, tokens, *hashes, size = struct.unpack_from("<8sII4QQ", data)
        assert (magic, version, size) == (b"YOKENODE", 1, len(data) - 72)
        assert path.stem == "{:016x}{:016x}-{:02}-{:016x}{:016x}".format(
            *hashes[:2], tokens, *hashes[2:]
        )
    with start(folder) as server:
        hits, reply = turn(server, text(70, 1), 20)
        assert hits == 69
        assert_replies_score_alike(server, [text(70, 1)], [reply], F16_CACHE)


def test_files_are_keyed_by_the_weights_the_kv_type_and_the_salt(tmp_path):
    folder, model = tmp_path / "folder", shutil.copy(TINY, tmp_path / "model.gguf")

    def hits(model, *options, **fields):
        with start(folder, model, ONE, *options) as server:
            return turn(server, text(100, 1), **fields)[0]

    assert hits(model) == 0
    assert hits(TINY) == 64  # The same weights under another name, and after another model.
    assert hits(model, cache_salt="other") == 0
    assert hits(model, "--kv", "int8") == 0
    assert hits(model, "--exact") == 0
    assert hits(HYBRID) == 0
    assert hits(model) == 64
    before = model.stat()
    with model.open("r+b") as file:  # The lowest bit of one weight, with the time put back.
        data = file.read()
        file.seek(-1000, os.SEEK_END)
        file.write(bytes([data[-1000] ^ 1]))
    os.utime(model, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert hits(model) == 0


def test_an_image_is_known_by_its_pixels_in_every_process(tmp_path):
    """Each process numbers its images from 1, and here the second has another one first."""
    options = [*ONE, "--conversation-dir", tmp_path]
    with serve("qwen35moe", *options) as server:
        *first, _ = ask(server, user(stripes(1), "What is it?"))
    with serve("qwen35moe", *options) as server:
        assert cached(ask(server, user(stripes(2), "What is it?"))[2]) < 20
        *again, usage = ask(server, user(stripes(1), "What is it?"))
        assert (again, cached(usage)) == (first, usage["prompt_tokens"] - 1)


def test_a_conversation_outlasts_a_worker(tmp_path):
    with start(tmp_path, HYBRID, TENSOR) as server:
        prompt = open_conversation(server, 1)
        await_writes(server)
        os.kill(server.workers()[1], signal.SIGKILL)
        server.await_log("the ranks are back")
        assert_resumes_exactly(server, prompt)
        await_writes(server)
        metrics = server.request("GET", "/metrics").text
        stored = sum(-(-p.stat().st_size // 4096) * 4096 for p in tmp_path.glob("*-*"))
        assert "\nyoke_disk_restored_tokens_total 203\n" in metrics
        assert f"\nyoke_disk_stored_bytes {stored}\n" in metrics
        assert 'yoke_disk_failures_total{operation="read"} 0\n' in metrics


def test_conversations_outlast_a_swap_of_models(tmp_path):
    with start(tmp_path, HYBRID, ONE, "--alias", "a", "--add-model", f"b={TINY}") as server:
        first = {name: turn(server, text(200, 1), model=name) for name in "ab"}
        for name, hits in ("a", 199), ("b", 192):
            assert first[name][0] == 0
            assert turn(server, text(200, 1), model=name) == (hits, first[name][1])
        assert disk(server, "restored_tokens") == 199 + 192


def flip(offset):
    def damage(path, _):
        data = bytearray(path.read_bytes())
        data[offset] ^= 1
        path.write_bytes(data)

    return damage


def replace_with(make):
    def damage(path, _):
        path.unlink()
        make(path)

    return damage


DAMAGES = {
    "magic": flip(0),
    "version": flip(8),
    "checksum": flip(60),
    "payload": flip(-1),
    "cut": lambda path, _: os.truncate(path, path.stat().st_size // 2),
    "empty": lambda path, _: os.truncate(path, 0),
    "longer": lambda path, _: os.truncate(path, path.stat().st_size + 1),
    "another node": lambda path, other: shutil.copy(other, path),
    "gone": lambda path, _: path.unlink(),
    "fifo": replace_with(os.mkfifo),
    "link": replace_with(lambda path: path.symlink_to("nowhere")),
}


@pytest.mark.parametrize("suffix", ["page", "checkpoint"])
def test_a_bad_file_is_a_miss_and_is_written_anew(tmp_path, suffix):
    prompts, files = {}, {}
    with start(tmp_path) as server:
        for seed, name in enumerate(["sound", *DAMAGES]):
            before = set(tmp_path.iterdir())
            prompts[name] = open_conversation(server, seed)
            await_writes(server)
            files[name] = sorted(set(tmp_path.glob(f"*.{suffix}")) - before)
    with start(tmp_path) as server:
        for name, damage in DAMAGES.items():  # Once they are listed, so that each must be read.
            for path in files[name]:
                damage(path, files["sound"][0])
        for name in DAMAGES:
            assert turn(server, prompts[name]) == (0, cold(server, prompts[name], 4)), name
        assert disk(server, "failed_reads") >= len(DAMAGES)
        assert "warning" not in server.log
    with start(tmp_path) as server:
        assert {name: turn(server, prompts[name])[0] for name in DAMAGES} == dict.fromkeys(
            DAMAGES, 212
        )


def test_the_folder_is_private_and_within_its_budget_and_other_files_stay(tmp_path):
    folder = tmp_path / "made/on/demand"
    mask = os.umask(0)
    try:
        with start(folder, TINY) as server:
            turn(server, text(900, 0))
    finally:
        os.umask(mask)
    assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o600}
    assert folder.stat().st_mode & 0o777 == 0o700
    partial = folder / (next(folder.glob("*.page")).name + ".partial")
    notes = folder / "notes.partial"
    for path in (partial, notes):
        path.write_bytes(bytes(10))
    with start(folder, TINY, ONE, "--conversation-disk-mib", 1) as server:
        assert (partial.exists(), notes.exists()) == (False, True)
        for seed in range(1, 9):
            turn(server, text(500, seed))
            await_writes(server)
            assert sum(path.stat().st_size for path in folder.iterdir()) <= 1 << 20
        assert disk(server, "written_bytes") > 2 << 20


def test_a_full_disk_is_one_warning(tmp_path):
    """A limit on the size of files stands in for it."""
    with start(tmp_path) as server:
        kept = open_conversation(server, 0)
        await_writes(server)
        usual = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (8192, usual[1]))
        before = set(tmp_path.iterdir())
        for seed in range(1, 4):
            lost = open_conversation(server, seed)
            await_writes(server)
        assert disk(server, "failed_writes") >= 3
        assert set(tmp_path.iterdir()) == before
        (warning,) = (line for line in server.log.splitlines() if "warning" in line)
        assert f"cannot store conversations in {tmp_path}: File too large" in warning
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, usual)
        later = open_conversation(server, 4)
    with start(tmp_path) as server:
        assert [turn(server, prompt)[0] for prompt in (kept, lost, later)] == [203, 0, 203]


def test_a_folder_that_cannot_be_used_is_refused(tmp_path):
    (tmp_path / "file").touch()
    for path in (tmp_path / "file", tmp_path / "file/below"):
        ports = ["--http", "127.0.0.1:0", "--grpc", "127.0.0.1:0"]
        line = refusal("serve", TINY, *ONE, *ports, "--conversation-dir", path)
        assert f"--conversation-dir {path} cannot be used: Not a directory" in line


def kill_during_a_write(server, victim, folder, skipped):
    """The server is frozen to make sure of a partial file. So many of those are let pass first."""
    deadline, seen = time.monotonic() + 60, set()
    while True:
        assert time.monotonic() < deadline
        partial = {name for name in os.listdir(folder) if name.endswith(".partial")}
        seen |= partial
        if not partial or len(seen) <= skipped:
            continue
        with frozen(server.process.pid):
            os.waitpid(server.process.pid, os.WUNTRACED)
            if any(folder.glob("*.partial")):
                os.kill(victim, signal.SIGKILL)
                return


def test_kills_during_writes_change_no_reply(tmp_path):
    """Every third kill hits a worker. The next start is asked again for what was being written, and
    all replies are compared with those of a server without a disk."""
    rng, killed, restored = random.Random(1), threading.Event(), 0
    ranks = [ONE, [*CPU, "--ranks", 2, "--split", "layer"]]  # These two agree to the bit.
    budget = ["--conversation-disk-mib", 24]
    prompts = (text(400, seed)[:n] for seed in itertools.count() for n in (100, 200, 300, 400))

    def talk(server):
        """Returns the last prompts, and the replies that came."""
        asked, replies = [], []
        with contextlib.suppress(requests.RequestException):
            while not killed.is_set():
                asked.append(next(prompts))
                replies.append(turn(server, asked[-1])[1])
        return asked[-4:], replies[len(asked[:-4]) :]

    with Server(HYBRID, *ONE, "--context", 1024) as judge, ThreadPoolExecutor(1) as client:
        asked = []
        for kill in range(KILLS + 1):
            with start(tmp_path, HYBRID, rng.choice(ranks), *budget) as server:
                assert not any(tmp_path.glob("*.partial"))
                for prompt in reversed(asked):
                    assert turn(server, prompt)[1] == turn(judge, prompt)[1]
                restored += disk(server, "restored_tokens") > 0
                if kill == KILLS:
                    break
                hits_worker = kill % 3 == 2
                victim = rng.choice(server.workers()) if hits_worker else server.process.pid
                killed.clear()
                talking = client.submit(talk, server)
                try:
                    kill_during_a_write(server, victim, tmp_path, rng.randrange(4))
                finally:
                    killed.set()
                asked, replies = talking.result()
                assert replies == [turn(judge, prompt)[1] for prompt in asked[: len(replies)]]
                if hits_worker:
                    assert len(replies) == len(asked)
                else:
                    wait_until(lambda: not server.members())
                    assert any(tmp_path.glob("*.partial"))
    print(f"After {restored} of {KILLS} kills, the next start resumed from the disk")
    assert restored > 0


def test_a_value_that_means_no_folder_makes_none(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Server(TINY, *CPU, "--context", 512, "--conversation-dir", "off") as server:
        server.complete(prompt=[1] * 200, max_tokens=1)
    assert "full path" in refusal("serve", TINY, "--conversation-dir", "~/conversations")
    assert list(tmp_path.iterdir()) == []
