"""The set-ups in docs/clients.md, with the real programs and a scripted model.

Each test needs its program on the PATH, or its library in this Python, and is skipped without.
"""

import json
import os
import re
import shutil
import socket
import subprocess

import pytest
import requests
from harness import CPU, ROOT, Process, Server, wait_until
from reciter import write_reciter

pytestmark = pytest.mark.clients

MANUAL = (ROOT / "docs/clients.md").read_text("utf-8")
ANSWER = "All done."
PATCH = "*** Begin Patch\n*** Add File: b.txt\n+[[done]]\n*** End Patch"
WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {}}}}


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


# What a tool reads or writes holds the cue of the next step, and a later script wins.
SCRIPTS = {
    "codex": call("exec_command", cmd="cat a.txt"),
    "patch": call("exec_command", cmd=f"apply_patch <<'END'\n{PATCH}\nEND"),
    "claude": call("Bash", command="cat a.txt"),
    "write": call("Write", file_path="b.txt", content="[[done]]\n"),
    "aider": "b.txt\n```\nhello\n```\n",
    "weather": call("weather", city="Oslo"),
    "done": ANSWER,
}


@pytest.fixture(scope="module")
def yoke(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_reciter(folder / "yoke.gguf", SCRIPTS)
    source = (ROOT / "tests/data/templates/families.jinja").read_text("utf-8")
    (folder / "template").write_text("{% set family = 'qwen3' %}" + source)
    options = ["--context", 131072, "--parallel", 2, "--chat-template", folder / "template"]
    with Server(folder / "yoke.gguf", *CPU, *options) as server:
        yield server
        assert "failed with 5" not in server.log


def set_up(client, server):
    """The first block under the client's heading."""
    block = re.search(rf"^## {client}\n.*?```\w+\n(.*?)\n```", MANUAL, re.DOTALL | re.MULTILINE)[1]
    return block.replace("http://127.0.0.1:8080", server.url)


def clean_environment(program, home, **more):
    """It has none of the user's settings, keys or proxies."""
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")
    return {"PATH": os.environ["PATH"], "HOME": str(home), "LANG": "C.UTF-8", **more}


def run(command, folder, env):
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 600}
    result = subprocess.run(["bash", "-c", command], cwd=folder, env=env, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_codex(yoke, tmp_path):
    env = clean_environment("codex", tmp_path)
    (tmp_path / ".codex").mkdir()
    quiet = "\n[analytics]\nenabled = false\n"
    (tmp_path / ".codex/config.toml").write_text(set_up("Codex", yoke) + quiet)
    (tmp_path / "a.txt").write_text("[[patch]]")
    command = "codex exec --skip-git-repo-check --sandbox danger-full-access '[[codex]]'"
    assert ANSWER in run(command, tmp_path, env)
    assert (tmp_path / "b.txt").read_text() == "[[done]]\n"


def test_claude_code(yoke, tmp_path):
    env = clean_environment("claude", tmp_path, CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1")
    (tmp_path / "a.txt").write_text("[[write]]")
    task = " --print '[[claude]]' --allowedTools 'Bash(cat:*),Write'"
    assert ANSWER in run(set_up("Claude Code", yoke) + task, tmp_path, env)
    assert (tmp_path / "b.txt").read_text() == "[[done]]\n"


def test_aider(yoke, tmp_path):
    env = clean_environment("aider", tmp_path, LITELLM_LOCAL_MODEL_COST_MAP="True")
    quiet = " --no-check-update --no-analytics --no-show-release-notes --no-show-model-warnings"
    task = " --no-git --yes-always --message '[[aider]]' b.txt"
    run(set_up("aider", yoke) + quiet + task, tmp_path, env)
    assert (tmp_path / "b.txt").read_text() == "hello\n"


def test_open_webui(yoke, tmp_path):
    settings = {"DATA_DIR": str(tmp_path), "WEBUI_SECRET_KEY": "unused", "OFFLINE_MODE": "true"}
    env = clean_environment("open-webui", tmp_path, **settings)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = "exec env " + set_up("Open WebUI", yoke).replace("--port 3000", f"--port {port}")
    url = f"http://127.0.0.1:{port}/api"
    with (
        Process("-c", command + " >&2", program="bash", env=env) as site,
        requests.Session() as web,
    ):
        web.trust_env = False

        def listens():
            assert site.process.poll() is None, site.log
            with socket.socket() as connection:
                return connection.connect_ex(("127.0.0.1", port)) == 0

        wait_until(listens, 900)
        account = {"name": "test", "email": "test@example.com", "password": "Unused-123"}
        token = web.post(f"{url}/v1/auths/signup", json=account).json()["token"]
        web.headers["Authorization"] = f"Bearer {token}"
        assert "yoke" in [model["id"] for model in web.get(f"{url}/models").json()["data"]]
        chat = {"model": "yoke", "messages": [{"role": "user", "content": "[[done]]"}]}
        reply = web.post(f"{url}/chat/completions", json=chat).json()
        assert reply["choices"][0]["message"]["content"] == ANSWER


@pytest.fixture
def library(yoke, monkeypatch):
    """Imports a library, in the manual's environment."""
    for name, value in re.findall(r"(\w+)=(\S+)", set_up("Python libraries", yoke)):
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")  # Traces would go to OpenAI.
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    return pytest.importorskip


def weather(city: str) -> str:
    """Gives a forecast."""
    return "[[done]]" if city == "Oslo" else "unknown"


def with_result(reply, call_id, arguments):
    result = {"role": "tool", "tool_call_id": call_id, "content": weather(**arguments)}
    return [{"role": "user", "content": "[[weather]]"}, reply, result]


def test_the_agents_sdk(library):
    agents = library("agents")
    agent = agents.Agent(name="test", tools=[agents.function_tool(weather)])
    assert agents.Runner.run_sync(agent, "[[weather]]").final_output == ANSWER


def test_pydantic_ai(library):
    agent = library("pydantic_ai").Agent("openai:yoke", tools=[weather])
    assert agent.run_sync("[[weather]]").output == ANSWER


def test_litellm(library):
    litellm = library("litellm")

    def ask(messages):
        tools = [{"type": "function", "function": WEATHER}]
        return litellm.completion("openai/yoke", messages, tools=tools).choices[0].message

    reply = ask([{"role": "user", "content": "[[weather]]"}])
    (made,) = reply.tool_calls
    assert ask(with_result(reply, made.id, json.loads(made.function.arguments))).content == ANSWER
    with pytest.raises(litellm.ContextWindowExceededError):
        ask([{"role": "user", "content": "x" * 140_000}])


def test_langchain(library):
    model = library("langchain_openai").ChatOpenAI(model="yoke").bind_tools([weather])
    reply = model.invoke("[[weather]]")
    (made,) = reply.tool_calls
    assert model.invoke(with_result(reply, made["id"], made["args"])).content == ANSWER
    with pytest.raises(library("langchain_core.exceptions").ContextOverflowError):
        model.invoke("x" * 140_000)
