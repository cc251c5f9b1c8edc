"""Resolving and downloading models."""

import fcntl
import hashlib
import json
import random
import subprocess
import time
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from mock_hub import DATA, REPOSITORY, MockHub, describe

WEIGHTS = random.Random(0).randbytes(8 << 20)
DIGEST = hashlib.sha256(WEIGHTS).hexdigest()
FOLDER = "models--owner--model"
BRIEF_BENCH = ["--prefill", 8, "--streams", 2, "--tokens", 2, "--runs", 1, "--context", 256]
QUANTS = [
    "M-Q4_K_M.gguf",
    "M-UD-IQ4_XS.gguf",
    "m.bf16.gguf",
    "Q8_0/M #1-Q8_0-00001-of-00002.gguf",
    "Q8_0/M #1-Q8_0-00002-of-00002.gguf",
    "mmproj-F16.gguf",
]


@pytest.fixture
def resolve(programs, environment):
    """Gives hub_probe's last line, and keeps the earlier ones in `events`."""

    def run(model=REPOSITORY, *arguments, **variables):
        command = [programs / "hub_probe", model, *arguments]
        done = subprocess.run(command, env=environment | variables, capture_output=True, text=True)
        assert done.returncode in (0, 1)
        *run.events, result = done.stdout.splitlines()
        return result

    return run


@pytest.fixture(autouse=True)
def one_file(hub):
    hub.files = {"M-Q4_0.gguf": WEIGHTS}


def named(names):
    return {name: name.encode() for name in names}


def test_paths_need_no_hub(resolve, hub, tmp_path):
    assert resolve(tmp_path) == str(tmp_path)
    for path in ("models/typo.gguf", "/owner/model", "./model", "../model", "a/b/c", "typo"):
        assert resolve(path) == f"NOT_FOUND: {path}: no such file or folder"
    assert not hub.authorizations
    assert "no such file or folder, and" in resolve("models/typo")


@pytest.mark.parametrize(
    "config, reason",
    [
        ({"model_type": "novel"}, 'unknown architecture "novel"'),
        ({"model_type": "llama", "quantization_config": {"quant_method": "awq"}}, '"awq"'),
        ({"model_type": "llama", "num_hidden_layers": 5000}, "num_hidden_layers is 5000"),
    ],
)
def test_a_checkpoint_that_cannot_run_is_not_downloaded(yoke, hub, config, reason):
    hub.files = named(["tokenizer.json", "model.safetensors"])
    hub.files["config.json"] = json.dumps(config).encode()
    done = yoke("plan", REPOSITORY)
    assert done.returncode == 1 and reason in done.stderr
    assert len(hub.downloads) == 1


def test_a_checkpoint_is_fetched_once_and_shared(resolve, hub, tmp_path):
    index = json.dumps({"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}})
    needed = named(["config.json", "tokenizer.json", "chat_template.jinja"])
    needed |= named(["model-1.safetensors", "model-2.safetensors"])
    needed["model.safetensors.index.json"] = index.encode()
    hub.files = named(["README.md", "consolidated.safetensors", "onnx/model.onnx"]) | needed
    folder = Path(resolve())
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == needed
    assert resolve() == resolve(HF_HUB_OFFLINE="1") == str(folder)
    assert len(hub.downloads) == len(needed)
    theirs = hf_hub_download(
        REPOSITORY, "model-1.safetensors", cache_dir=tmp_path / "hub", local_files_only=True
    )
    assert Path(theirs).parent == folder

    (folder / "model-2.safetensors").unlink()
    assert "no complete copy" in resolve(HF_HUB_OFFLINE="1")


@pytest.mark.parametrize(
    ("quant", "files"),
    [("", QUANTS[:1]), (":iq4_xs", QUANTS[1:2]), (":BF16", QUANTS[2:3]), (":Q8_0", QUANTS[3:5])],
)
def test_a_quantisation_brings_only_its_parts(resolve, hub, quant, files):
    hub.files = named(QUANTS)
    assert Path(resolve(REPOSITORY + quant)).read_text() == files[0]
    assert [name for name, _ in hub.downloads] == files
    assert any("using Q4_K_M" in event for event in resolve.events) == (quant == "")


@pytest.mark.parametrize(
    "options, fetched",
    [
        ([], ["mmproj-F16.gguf", "mtp-M-Q8_0.gguf"]),
        (["--mmproj", "off"], ["mtp-M-Q8_0.gguf"]),
        (["--mmproj", REPOSITORY + ":BF16", "--speculate", "off"], ["mmproj-BF16.gguf"]),
    ],
)
def test_a_model_brings_its_companions(yoke, hub, options, fetched):
    data = DATA / "images"
    encoder = (data / "mmproj-F16.gguf").read_bytes()
    hub.files = named(["mtp-M-BF16.gguf", "mtp-M-Q8_0.gguf", "mtp-N-Q8_0.gguf", "N-Q8_0.gguf"])
    hub.files |= {"mmproj-BF16.gguf": encoder + bytes(32), "mmproj-F16.gguf": encoder}
    hub.files["Q4_0/M-Q4_0.gguf"] = (data / "qwen35moe.gguf").read_bytes()
    command = [REPOSITORY + ":Q4_0", *options]
    previewed = yoke("plan", *command)
    assert not hub.downloads
    assert yoke("bench", *command, *BRIEF_BENCH).returncode == 0
    for done in (previewed, yoke("plan", *command), yoke("plan", *command, HF_HUB_OFFLINE="1")):
        assert done.returncode == 0, done.stderr
        assert ("images of up to" in done.stdout) == ("mmproj" in fetched[0])
    assert [name for name, _ in hub.downloads] == ["Q4_0/M-Q4_0.gguf", *fetched]


@pytest.mark.parametrize("options, quant", [([], "Q8_0"), (["--mtp", REPOSITORY + ":F16"], "F16")])
def test_a_head_is_fetched_from_its_own_folder(yoke, hub, options, quant):
    head = (DATA / "drafts/mtp-qwen4exp.gguf").read_bytes()
    hub.files = {"MTP/mtp-M-F16.gguf": head + bytes(32), "MTP/mtp-M-Q8_0.gguf": head}
    hub.files["Q4_0/M-Q4_0.gguf"] = (DATA / "reference/qwen4exp.gguf").read_bytes()
    assert yoke("bench", REPOSITORY, *options, *BRIEF_BENCH).returncode == 0
    done = yoke("plan", REPOSITORY, *options)
    wanted = f"MTP/mtp-M-{quant}.gguf"
    assert f"holds the draft head (../{wanted})" in done.stdout, done.stderr
    assert [name for name, _ in hub.downloads] == ["Q4_0/M-Q4_0.gguf", wanted]


@pytest.mark.parametrize(
    "quant, wanted, others",
    [
        (":M-IQ2XXS-chat-imatrix.gguf", "M-IQ2XXS-chat-imatrix.gguf", ["M-IQ2XXS-chat.gguf"]),
        ("", "M-IQ2XXS-chat-imatrix.gguf", []),
        ("", "M-Q2_K.gguf", ["M.imatrix.gguf", "M-BF16-imatrix.gguf", "imatrix-M-Q8_0.gguf"]),
        ("", "M-MXFP4.gguf", ["dspark-M-Q8_0.gguf", "DFlash-M-Q4_K_M.gguf", "eagle3-M-Q4_0.gguf"]),
        ("", "M-MXFP4.gguf", ["M-DSpark-Q8_0.gguf"]),
        ("", "M-DSpark-Q8_0.gguf", ["M-DSpark-Q2_K.gguf"]),
        (":Q4_K_M", "Org_M_Q4_K_M.gguf", ["Org_M_Q8_0.gguf", "Org_M_Q4_K_S.gguf"]),
        (":UD-Q4_K_XL", "M_UD_Q4_K_XL.gguf", ["M_Q4_K_XL.gguf"]),
        (":Q4_0", "M-Q4_0.gguf", ["M-Q4_0_F16.gguf"]),
    ],
)
def test_the_model_is_told_from_other_files(resolve, hub, quant, wanted, others):
    hub.files = named([wanted, *others])
    assert Path(resolve(REPOSITORY + quant)).read_text() == wanted
    assert hub.downloads == [(wanted, 0)]


def test_a_drafter_is_no_model(resolve, hub):
    hub.files = named(["M-Q4_K_M.gguf", "dflash-M-BF16.gguf"])
    assert resolve(REPOSITORY + ":BF16").endswith("BF16 is not there; the choices are Q4_K_M")


@pytest.mark.parametrize("host", ["hf.co/", "huggingface.co/", "https://huggingface.co/"])
def test_a_name_may_have_the_host_before_it(resolve, host):
    assert Path(resolve(f"{host}{REPOSITORY}:Q4_0")).read_bytes() == WEIGHTS


def test_the_first_request_for_a_file_has_a_range(resolve, hub):
    hub.needs_ranges = True
    assert Path(resolve()).read_bytes() == WEIGHTS


@pytest.mark.parametrize(
    "part, headers", [("/api/", {"RateLimit": '"api";r=0;t=1'}), ("/resolve/", {"Retry-After": 1})]
)
def test_a_rate_limit_is_awaited(resolve, hub, part, headers):
    hub.rate_limits = {part: [headers]}
    start = time.monotonic()
    assert Path(resolve()).read_bytes() == WEIGHTS
    assert time.monotonic() - start >= 1
    assert resolve.events[0].endswith("waits 1 s")


def test_a_long_rate_limit_is_named_and_the_cache_does_not_wait(resolve, hub):
    hub.rate_limits = {"/api/": [{"Retry-After": 3600}]}
    assert f"{REPOSITORY}: the hub has rate-limited this client" in resolve()
    path = resolve()
    hub.rate_limits = {"/api/": [{"Retry-After": 200}]}
    assert resolve() == path
    assert "using the cached copy" in resolve.events[0]


def test_a_wrong_quantisation_lists_the_choices(resolve, hub):
    hub.files = named(QUANTS[:4])
    assert "the choices are Q4_K_M, UD-IQ4_XS, Q8_0, BF16" in resolve(REPOSITORY + ":F16")
    assert "00002-of-00002.gguf is missing" in resolve(REPOSITORY + ":Q8_0")
    hub.files = named(["M-Q2_K.gguf", "M-Q6_K.gguf"])
    assert "Q2_K, Q6_K" in resolve()
    assert not hub.downloads


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_cancelled_download_resumes(resolve, hub, honours_ranges):
    hub.honours_ranges = honours_ranges
    hub.most_bytes = 2 << 20
    assert resolve(REPOSITORY, "1").startswith("CANCELLED")
    hub.most_bytes = None
    assert Path(resolve()).read_bytes() == WEIGHTS
    assert (hub.downloads[-1][1] > 0) == honours_ranges
    assert resolve.events[-1] == f"progress {len(WEIGHTS)} {len(WEIGHTS)}"


def test_a_broken_connection_is_retried_while_it_makes_progress(resolve, hub):
    hub.most_bytes = 0
    assert f"stopped at 0 of {len(WEIGHTS)} bytes" in resolve()
    hub.most_bytes = 1 << 20
    assert Path(resolve()).read_bytes() == WEIGHTS


@pytest.mark.parametrize("listed", [WEIGHTS[::-1], WEIGHTS[:9]], ids=["damaged", "too long"])
def test_wrong_bytes_are_not_kept(resolve, hub, tmp_path, listed):
    hub.describe = lambda name, _: describe(name, listed)
    assert resolve().startswith("DATA_LOSS")
    assert list((tmp_path / "hub" / FOLDER / "blobs").iterdir()) == []


def test_a_download_larger_than_the_disk_is_refused(resolve, hub):
    hub.describe = lambda *file: describe(*file) | {"lfs": {"oid": DIGEST, "size": 1 << 44}}
    assert "needs 16777216 MiB" in resolve()


def test_the_cache_serves_older_commits_when_the_hub_is_down(resolve, hub):
    hub.files = named(QUANTS)
    older = resolve(REPOSITORY + ":Q8_0")
    hub.commit = "b" * 40
    resolve(REPOSITORY + ":BF16")
    hub.commit = "garbled"
    assert resolve(REPOSITORY + ":Q8_0") == older
    assert "using the cached copy" in resolve.events[0]
    hub.close()
    assert resolve(REPOSITORY + ":Q8_0") == older
    assert "cannot be reached" in resolve(REPOSITORY + ":Q4_K_M")


def test_the_token_goes_to_the_hub_alone(resolve, hub, tmp_path):
    hub.token = "made-up"
    hub.storage = MockHub()
    hub.storage.files = hub.files
    assert "HF_TOKEN" in resolve()
    (tmp_path / "token").write_text("made-up\n")
    assert "HF_TOKEN" in resolve(HF_TOKEN="wrong")
    assert Path(resolve()).read_bytes() == WEIGHTS
    assert hub.storage.authorizations == {None}
    hub.storage.close()


def test_the_server_cannot_name_a_path_outside_the_cache(resolve, hub, tmp_path):
    hub.files = named(["../../../../out.gguf", f"{tmp_path}/out.gguf", "a/../../out.gguf"])
    assert "no GGUF or safetensors weights" in resolve()
    hub.files = named(["M.gguf"])
    hub.describe = lambda *file: describe(*file) | {"lfs": {"oid": "../../../out", "size": 6}}
    assert "no usable checksum" in resolve()
    hub.commit = "../../../out"
    assert "not a listing" in resolve()
    assert list(tmp_path.iterdir()) == []


def test_a_blob_that_another_program_is_writing_is_awaited(programs, environment, hub, tmp_path):
    lock = tmp_path / "hub/.locks" / FOLDER / f"{DIGEST}.lock"
    lock.parent.mkdir(parents=True)
    with lock.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        command = [programs / "hub_probe", REPOSITORY]
        waiter = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)
        assert "waiting" in waiter.stdout.readline()
        (tmp_path / "hub" / FOLDER / "blobs" / DIGEST).write_bytes(WEIGHTS)
    assert Path(waiter.communicate()[0].splitlines()[-1]).read_bytes() == WEIGHTS
    assert not hub.downloads
