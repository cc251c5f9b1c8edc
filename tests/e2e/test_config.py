"""Settings in a file."""

import json
import re

import pytest
from harness import CPU, FREE_PORTS, ROOT, TINY, Process, free_instance, refusal, run_yoke

PLAIN = f"model = {TINY}\ndevices = cpu\ncontext = 128\nexact = true\nhttp = 127.0.0.1:0\n"


@pytest.fixture
def conf(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "a.conf").write_bytes(text.encode(encoding))
        return tmp_path / "a.conf"

    return write


def planned(*options):
    result = run_yoke("plan", "--json", *options)
    assert result.returncode == 0, result.stderr
    plan = json.loads(result.stdout)
    return plan["context"], plan["exact"]


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
        PLAIN.replace(" = ", "=").rstrip(),
        "version = 1\n\n# a comment\n  ; another\n" + PLAIN.replace("\n", "\t# why\n  "),
        re.sub("= (.*)", r'= "\1" # quoted', PLAIN),
        PLAIN.replace("128", "0128").replace("true", "True").replace("\n", "\r"),
    ],
    ids=["plain", "Windows", "tight", "comments", "quotes", "other spellings"],
)
def test_ways_to_write_it(conf, text):
    assert planned("--config", conf(text)) == (128, True)


def test_the_command_line_wins(conf):
    path = conf(PLAIN.replace("true", "false").replace(str(TINY), "absent.gguf"))
    assert planned(TINY, "--config", path, "--context", 64) == (64, False)


@pytest.mark.parametrize(
    "line, complaint",
    [
        ("paralel = 2", 'unknown key "paralel"; the nearest valid key is "parallel"'),
        ("vram_mib = 2", 'the nearest valid key is "vram-mib"'),
        ("--Ranks = 2", 'the nearest valid key is "ranks"'),
        ("api-key = secret", 'the nearest valid key is "api-key-file"'),
        ("config = other.conf", 'unknown key "config"'),
        ("[serve]", "expected KEY = VALUE"),
        ("parallel =", "the value is missing"),
        ("parallel = many", "many is not supported"),
        ("split = 'layer", "the closing quote is missing"),
        ("no-auth = maybe", "must be true or false"),
        ("context = 64", "a.conf:3"),
        ("version = 2", "only version 1"),
    ],
)
def test_a_wrong_line_is_named(conf, line, complaint):
    path = conf(PLAIN + line)
    error = refusal("serve", "--config", path, "--grpc", "127.0.0.1:0", statuses=[2])
    assert f"{path}:6: " in error and complaint in error and "secret" not in error


def test_wrong_files(conf, tmp_path):
    assert "not in UTF-8" in refusal("serve", "--config", conf(PLAIN, "utf-16"))
    assert "absent.conf: No such file" in refusal("serve", "--config", tmp_path / "absent.conf")
    assert "Is a directory" in refusal("serve", "--config", tmp_path)
    assert "model = ..." in refusal("serve", "--config", ROOT / "deploy/yoke.conf", statuses=[2])
    assert "MODEL is required" in refusal("serve", statuses=[2])


def test_every_option_can_stand_in_it_and_is_logged(conf):
    usage = run_yoke("serve", "--help").stdout
    keys = set(re.findall(r"^ +--([a-z-]+)", usage, re.MULTILINE)) - {"config", "help"}
    assert len(keys) > 25
    for key in keys:
        assert "unknown key" not in refusal("serve", "--config", conf(f"{key} = 1"))
    with Process("serve", "--config", conf(PLAIN), "--grpc", "127.0.0.1:0") as yoke:
        address = yoke.await_log(r"ready in .* gRPC (\S+)\n")[1]
        lines = re.findall("^yoke: (?:settings|by default): (.*)", yoke.log, re.MULTILINE)
        logged = dict(item.split(" = ") for item in " | ".join(lines).split(" | "))
        assert logged.keys() == keys | {"model"}
        assert (logged["context"], logged["exact"], logged["max-queue"]) == ("128", "true", "256")
        assert (
            "128 tokens" in run_yoke("status", "--config", conf(f"{PLAIN}grpc = {address}")).stdout
        )


def test_an_instance_needs_a_number_or_addresses(tmp_path):
    start = ["serve", tmp_path / "absent.gguf", *CPU, "--instance", "coder"]
    assert "needs a value for grpc" in refusal(*start, statuses=[2])
    assert "absent.gguf" in refusal(*start, *FREE_PORTS)


def test_a_client_finds_an_instance_by_its_number(conf):
    number = free_instance()
    with Process("serve", TINY, *CPU, "--instance", number, "--http", "127.0.0.1:0") as yoke:
        yoke.await_log("ready in")
        for way in (["--instance", number], ["--config", conf(f"instance = {number}")]):
            assert json.loads(run_yoke("status", "--json", *way).stdout)["state"] == "STATE_READY"
