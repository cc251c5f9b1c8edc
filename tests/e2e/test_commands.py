"""run, chat, plan and status."""

import fcntl
import json
import os
import pty
import re
import select
import signal
import socket
import subprocess

import pytest
from harness import (
    CPU,
    HELLO,
    REFERENCE,
    TINY,
    YOKE,
    Process,
    Server,
    error_lines,
    run_yoke,
    wait_until,
)

SYSTEM = {"role": "system", "content": "Be brief."}
ONE_RANK = [*CPU, "--ranks", 1]
GREEDY = ["--temperature", 0, "--max-tokens", 12]


def answer(server, messages, **options):
    options = {"temperature": 0, "max_tokens": 12, **options}
    return server.choice(messages=messages, **options)["message"]["content"]


def printed(*replies):
    """As a text-mode pipe gives them."""
    text = "".join(reply.removesuffix("\n") + "\n" for reply in replies)
    return re.sub(r"\r\n?", "\n", text)


def test_version_and_help():
    assert re.fullmatch(r"yoke \d+\.\d+\.\d+\n", run_yoke("--version").stdout)
    assert "a lone reply" in run_yoke("serve", "--help").stdout
    bare = run_yoke()
    assert bare.returncode == 2 and "serve" in bare.stderr


def test_run_prints_only_the_reply(server):
    sampling = ["--temperature", 0.8, "--top-k", 20, "--seed", 5, "--max-tokens", 12]
    result = run_yoke(
        "run", TINY, *ONE_RANK, "--system", "Be brief.", "--prompt", "Hello", *sampling
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout == printed(
        answer(server, [SYSTEM, *HELLO], temperature=0.8, top_k=20, seed=5)
    )
    assert re.search(r"prompt: \d+ tokens in .* reply: 12 tokens", result.stderr)


def test_run_takes_its_prompt_as_an_argument_or_from_a_pipe(server):
    expected = printed(answer(server, HELLO, temperature=0))
    assert run_yoke("run", TINY, "Hello", *ONE_RANK, *GREEDY).stdout == expected
    assert run_yoke("run", TINY, *ONE_RANK, *GREEDY, stdin="Hello").stdout == expected
    both = printed(answer(server, [{"role": "user", "content": "Sum\n\n1 2"}], temperature=0))
    assert run_yoke("run", TINY, "Sum", *ONE_RANK, *GREEDY, stdin="1 2").stdout == both
    assert "there is no prompt" in run_yoke("run", TINY).stderr


@pytest.mark.parametrize(
    "flags, advice",
    [(["-m", TINY], "first argument"), ([TINY, "--ctx-size=64"], "use --context")],
)
def test_a_flag_of_llama_cpp_gets_its_counterpart(flags, advice):
    result = run_yoke("serve", *flags)
    assert result.returncode == 2 and advice in result.stderr


def test_a_model_without_a_chat_template(server, tmp_path):
    model = tmp_path / "base.gguf"
    model.write_bytes(TINY.read_bytes().replace(b".chat_template", b".lost_template"))
    result = run_yoke("run", model, *ONE_RANK, "--prompt", "Hello", *GREEDY)
    assert result.stdout == printed(
        server.choice(prompt="Hello", temperature=0, max_tokens=12)["text"]
    )
    assert "plain text" in result.stderr
    with Server(model, *CPU) as base:
        refused = base.post({"messages": HELLO})
        assert refused.status_code == 400 and "chat template" in refused.text


@pytest.mark.parametrize("how", ["interrupt", "closed output"])
def test_run_stops_cleanly(how):
    # This model's greedy answer to this prompt runs to thousands of tokens.
    with Process("run", REFERENCE / "llama.gguf", *CPU, "--ranks", 2, "--prompt", "Hi") as yoke:
        assert yoke.process.stdout.read(1)
        if how == "interrupt":
            os.killpg(yoke.process.pid, signal.SIGINT)
        else:
            yoke.process.stdout.close()
        assert yoke.process.wait(10) == 0
        assert yoke.members() == [] and "reply:" not in yoke.log


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_run_stops_behind_a_reader_that_has_stalled(stream):
    unread, full = os.pipe()
    os.write(full, bytes(fcntl.fcntl(full, fcntl.F_GETPIPE_SZ)))
    command = [YOKE, "run", TINY, *CPU, "--prompt", "Hi", "--max-tokens", "8"]
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, stream: full}
    with subprocess.Popen(command, **streams) as yoke:
        try:
            with pytest.raises(subprocess.TimeoutExpired):
                yoke.wait(2)
            yoke.terminate()
            assert yoke.wait(10) == 0
        finally:
            yoke.kill()
            os.close(unread)
            os.close(full)


def test_chat_from_a_pipe_keeps_the_conversation(server):
    lines = "Hello\n\nAgain\n/clear\nHello\n/exit\nUnread\n"
    result = run_yoke("chat", "--grpc", server.grpc, *GREEDY, stdin=lines)
    first = answer(server, HELLO)
    history = [
        *HELLO,
        {"role": "assistant", "content": first},
        {"role": "user", "content": "Again"},
    ]
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout == printed(first, answer(server, history), first)


def test_chat_in_a_terminal():
    def read_to_prompt():
        seen = b""
        while not seen.endswith(b"\r\n> "):
            assert select.select([terminal], [], [], 20)[0], seen
            seen += os.read(terminal, 4096)
        return seen.decode()

    terminal, device = pty.openpty()
    with Server(TINY, *ONE_RANK, "--context", 512) as server:
        command = [YOKE, "chat", "--grpc", server.grpc, "--seed", "1", "--temperature", "100"]
        chat = subprocess.Popen(command, stdin=device, stdout=device, stderr=device)
        try:
            assert "qwen3moe" in read_to_prompt()
            os.write(terminal, b"~" * 600 + b"\n")
            assert "context length is 512" in read_to_prompt()
            os.write(terminal, b"Hello\n")
            reply = read_to_prompt()
            assert "reply:" in reply
            assert not re.search(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]", reply)

            (worker,) = server.workers()
            os.kill(worker, signal.SIGSTOP)
            os.write(terminal, b"/clear\n")
            read_to_prompt()
            os.write(terminal, b"Hello\n")
            wait_until(lambda: server.status()["running_requests"])
            chat.send_signal(signal.SIGINT)
            assert "reply:" not in read_to_prompt()
            os.kill(worker, signal.SIGCONT)

            os.write(terminal, b"\x04")
            assert chat.wait(10) == 0
        finally:
            chat.kill()
            os.close(terminal)
            os.close(device)


@pytest.mark.parametrize("command", ["chat", "status"])
def test_no_server(command):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        result = run_yoke(command, "--grpc", address)
    assert result.returncode == 1
    assert result.stderr.splitlines() == error_lines(result.stderr) and address in result.stderr


def test_plan():
    options = [*CPU, "--ranks", 2, "--context", 300, "--parallel", 3, "--split", "tensor"]
    options += ["--kv", "f16", "--speculate", "off"]
    plan = json.loads(run_yoke("plan", TINY, *options, "--json").stdout)
    assert (plan["split"], plan["context"], plan["parallel"]) == ("tensor", 300, 3)
    assert "subsets" in plan and [rank["gpu"] for rank in plan["ranks"]] == [-1, -1]
    assert all("numa_node" in rank and rank["cpus"] for rank in plan["ranks"])
    assert "300" in run_yoke("plan", TINY, *options).stdout


def test_plan_lists_each_ranks_program():
    options = [*CPU, "--ranks", 2, "--split", "tensor", "--program"]
    programs = run_yoke("plan", TINY, *options).stdout.split("Program of rank ")[1:]
    assert len(programs) == 2
    for program in programs:
        assert program.count("all-reduce") == 5
        # Half of the heads: 256 + 128 + 128 rows of 128 float16 weights.
        assert re.search(r"norm \+ GEMM +131072 B +[\d.]+ .s  F16 256x128, F16 128x128", program)


def test_a_context_beyond_the_trained_length_warns():
    usual = run_yoke("plan", TINY, *CPU, "--json")
    plan = json.loads(usual.stdout)
    assert (usual.stderr, len(plan["ranks"])) == ("", 1)
    longer = run_yoke("plan", TINY, *CPU, "--context", plan["context"] + 1)
    assert longer.returncode == 0
    assert re.match(rf"yoke: warning: .* trained on {plan['context']} tokens", longer.stderr)


def test_status(server):
    status = server.status()
    assert (status["state"], status["queued_requests"]) == ("STATE_READY", 0)
    text = run_yoke("status", "--grpc", server.grpc).stdout
    assert text.startswith("qwen3moe: ready") and "rank 0: CPU" in text
