"""The page at /, in Chromium."""

import json
import os
import shutil
import signal

import pytest
from browser import Browser
from harness import CPU, ROOT, TINY, Server, run_yoke, send, wait_until
from reciter import write_reciter

MARKUP = "<img src=x onerror=alert(1)>"
REPLY = f"</pre><script>alert(2)</script>{MARKUP} &amp; ☔"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not shutil.which("chromium"):
        pytest.skip("Chromium is not installed")
    running = Browser(tmp_path_factory.mktemp("profile"))
    yield running
    running.close()


def test_it_shows_the_machine_at_work(browser):
    with Server(TINY, *CPU, "--ranks", 2, "--expert-cache-slots", 8) as server:
        browser.open(server.url)
        browser.await_text("machine", "Rank 1")
        assert (browser.text("state"), browser.text("model")) == ("ready", "qwen3moe")
        for part in ("NUMA node", "Rank 0", "KV", "expert cache", "the hot pool"):
            assert part in browser.text("machine")
        with send(server, {"prompt": [1], "max_tokens": 8000, "ignore_eos": True}):
            wait_until(lambda: int(browser.text("speed")) > 0, 60)
            os.kill(server.workers()[0], signal.SIGKILL)
            browser.await_text("restarts", "1")
        server.await_requests(running=0)
        browser.await_text("hit-rate", f"{server.status()['experts']['hit_rate']:.1%}")
        wait_until(lambda: browser.text("speed") == "0", 60)
        asked = [event["request"]["url"] for event in browser.heard("Network.requestWillBeSent")]
        assert all(url.startswith((server.url, "data:")) for url in asked)
        assert browser.heard("Runtime.exceptionThrown") + browser.heard("Log.entryAdded") == []
    browser.await_text("state", "unreachable")


def test_it_draws_gpus(browser, server):
    """From the plan for an invented machine, which the test hands to the page's own function."""
    gpus = [
        {"index": i, "name": MARKUP, "numa_node": i // 2, "total_bytes": 2**33, "free_bytes": 2**33}
        for i in range(3)
    ]
    nodes = [{"id": i, "cpus": list(range(4 * i, 4 * i + 4)), "free_bytes": 2**34} for i in (0, 1)]
    links = [{"first": 0, "second": 1, "nvlinks": 4}]
    machine = {"gpus": gpus, "nodes": nodes, "links": links, "free_ram_bytes": 2**35}
    dump = json.dumps({"version": 1, "topology": machine})
    plan = run_yoke("plan", TINY, "--json", "--topology", "/dev/stdin", stdin=dump).stdout
    browser.open(server.url)
    drawn = browser.evaluate(
        f"drawMachine({{plan: {plan}, pools: []}}, {json.dumps(machine)});"
        "[...document.querySelectorAll('.node, #links')].map((node) => node.textContent)"
    )
    assert f"Rank 1GPU 1, {MARKUP}" in drawn[0] and "of 8.0 GiB" in drawn[0]
    assert "not used" in drawn[1] and drawn[2] == "GPUs 0 and 1: 4 NVLinks"


def test_text_stays_text(browser, tmp_path):
    model, template = tmp_path / f"{MARKUP}.gguf", ROOT / "tests/data/templates/tagged_tools.jinja"
    write_reciter(model, {"markup": f"<think>\n{MARKUP}\n</think>\n\n{REPLY}"})
    with Server(model, *CPU, "--chat-template", template) as server:
        browser.open(server.url)
        browser.submit("prompt", f"{MARKUP}[[markup]]")
        browser.await_text("summary", " out, in ")
        shown = [browser.text(name) for name in ("model", "reasoning", "reply")]
        assert shown == [MARKUP, MARKUP, REPLY]
        assert browser.evaluate("document.querySelectorAll('img, script').length") == 1
        browser.submit("prompt", "long " * 9000)
        browser.await_text("summary", "context length is")


def test_a_model_without_a_template_continues_the_text(browser, reciter):
    with Server(reciter, *CPU) as server:
        browser.open(server.url)
        browser.submit("prompt", "[[answer]]")
        browser.await_text("reply", "21 °C")


def test_it_asks_for_the_key(browser, tmp_path):
    (tmp_path / "key").write_text("sesame")
    with Server(TINY, *CPU, "--context", 64, "--api-key-file", tmp_path / "key") as server:
        browser.open(server.url)
        browser.submit("key", "barley")
        browser.await_text("notice", "is wrong")
        assert browser.text("main") == ""
        browser.submit("key", "sesame")
        browser.submit("prompt", "Hi")
        browser.await_text("summary", " out, in ")


def test_a_page_of_another_origin_cannot_call(browser, server):
    before = server.status()["prompt_tokens"]
    browser.open(server.url.replace("127.0.0.1", "localhost") + "/health")
    options = json.dumps({"method": "POST", "mode": "no-cors", "body": '{"prompt": "Hi"}'})
    browser.evaluate(f"fetch('{server.url}/v1/completions', {options}).catch(() => {{}})")
    wait_until(
        lambda: (
            browser.evaluate("1")
            and 403
            in [event["statusCode"] for event in browser.heard("Network.responseReceivedExtraInfo")]
        )
    )
    assert server.status()["prompt_tokens"] == before
