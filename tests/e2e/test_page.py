"""The page at /, in Chromium."""

import json
import os
import shutil
import signal
import time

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


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    model = tmp_path_factory.mktemp("model") / f"{MARKUP}.gguf"
    write_reciter(model, {"markup": f"<think>\n{MARKUP}\n</think>\n\n{REPLY}", "next": "**Next**"})
    options = ["--chat-template", ROOT / "tests/data/templates/tagged_tools.jinja"]
    with Server(model, *CPU, *options) as server:
        yield server


def contents(browser, selector):
    query = f"document.querySelectorAll('{selector}')"
    return browser.evaluate(f"[...{query}].map((element) => element.textContent)")


def say(browser, text, outcome=" out, in "):
    browser.submit("prompt", text)
    browser.await_text("summary", outcome)


def last_request(browser):
    requests = [event["request"] for event in browser.heard("Network.requestWillBeSent")]
    return json.loads([request for request in requests if "postData" in request][-1]["postData"])


def test_text_stays_text(browser, chat):
    browser.open(chat.url)
    say(browser, f"{MARKUP}[[markup]]")
    shown = contents(browser, "#model, .question, .reasoning, .answer")
    assert shown == [MARKUP, f"{MARKUP}[[markup]]", MARKUP, REPLY]
    assert browser.evaluate("document.querySelectorAll('img, script').length") == 1


def test_a_conversation(browser, chat):
    browser.open(chat.url)
    say(browser, "[[markup]]")
    say(browser, "long " * 1700, "context length is")
    assert browser.evaluate("document.getElementById('prompt').value") == "long " * 1700
    say(browser, "[[next]]")
    assert last_request(browser)["messages"] == [
        {"role": "user", "content": "[[markup]]"},
        {"role": "assistant", "content": REPLY, "reasoning_content": MARKUP},
        {"role": "user", "content": "[[next]]"},
    ]
    assert contents(browser, ".question, .answer strong") == ["[[markup]]", "[[next]]", "Next"]
    browser.evaluate("document.getElementById('clear').click()")
    say(browser, "[[next]]")
    assert len(last_request(browser)["messages"]) == len(contents(browser, ".reply")) == 1


def test_the_stop_button_cancels_the_request_and_keeps_the_text(browser, reciter):
    with Server(reciter, *CPU, "--context", 200_000, "--parallel", 1) as server:
        browser.open(server.url)
        # This makes the reply go on for minutes.
        browser.evaluate("""fetch = ((send) => (path, options) =>
            send(path, {...options, body: options.body?.replace("{", '{"ignore_eos": true, ')})
        )(fetch)""")
        browser.submit("prompt", "[[answer]]")
        browser.await_text("conversation", "21 °C")
        browser.evaluate("document.getElementById('stop').click()")
        browser.await_text("summary", "Stopped.")
        server.await_requests(running=0)
        assert 'outcome="cancelled"} 1' in server.request("GET", "/metrics").text
        assert "21 °C" in browser.text("conversation") and browser.text("send")


def test_it_picks_a_model_and_wakes_an_idle_server(browser, reciter):
    with Server(TINY, *CPU, "--add-model", f"b={reciter}", "--idle-unload", 0.1) as server:
        browser.open(server.url)
        browser.await_text("state", "unloaded")
        assert contents(browser, "option") == ["qwen3moe", "b"] and not browser.text("machine")
        browser.evaluate("document.getElementById('models').value = 'b'")
        say(browser, "[[answer]]")
        assert "21 °C" in browser.text("conversation")


MARKDOWN = {
    "# A *b*\ntext\nmore\n\n---": "<h1>A <em>b</em></h1><p>text\nmore</p><hr>",
    "**a *b*** ~~c~~ __d__ \\*e\\*": (
        "<p><strong>a <em>b</em></strong> <del>c</del> <strong>d</strong> *e*</p>"
    ),
    "snake_case_name, 2 * 3 * 4, **open": "<p>snake_case_name, 2 * 3 * 4, **open</p>",
    "`<b>*a*` ``a`b`` `": "<p><code>&lt;b&gt;*a*</code> <code>a`b</code> `</p>",
    "````md\n```\n# a\n````\n```\n<open": (
        "<pre><code>```\n# a</code></pre><pre><code>&lt;open</code></pre>"
    ),
    "3. a\n   - b\n\n4. c\n> d": (
        '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ol>'
        "<blockquote><p>d</p></blockquote>"
    ),
    "| a | b |\n|:--|--|\n| `c` | d\\|e |": (
        "<table><tr><th>a</th><th>b</th></tr><tr><td><code>c</code></td><td>d|e</td></tr></table>"
    ),
    "[a](javascript:alert(1)) [b](data:text/html,c) [d](/status)": (
        "<p>[a](javascript:alert(1)) [b](data:text/html,c) [d](/status)</p>"
    ),
    '![a](https://b.example/"c)': (
        '<p><a href="https://b.example/&quot;c" title="https://b.example/&quot;c" target="_blank" '
        'rel="noreferrer">a</a></p>'
    ),
}


def render(browser, texts):
    """The HTML after each of these JavaScript strings has been shown in the same element."""
    return browser.evaluate(
        f"((element) => ({texts}).map((text) => (showMarkdown(element, text), element.innerHTML)))"
        "(document.createElement('div'))"
    )


def test_markdown(browser, chat):
    browser.open(chat.url)
    for text, html in MARKDOWN.items():
        streamed = [text[:end] for end in range(len(text) + 1)]
        assert render(browser, json.dumps(streamed))[-1] == html


@pytest.mark.parametrize("unit", ["[", "[a](", "*a ", "*a* ", "> ", "- ", "`a``", "|-\n", " "])
def test_a_reply_that_loops_does_not_hang_the_page(browser, chat, unit):
    browser.open(chat.url)
    start = time.monotonic()
    (html,) = render(browser, f"[{json.dumps(unit)}.repeat(50000) + 'end']")
    assert "end" in html[-400:] and time.monotonic() - start < 20


def test_a_model_without_a_template_continues_the_text(browser, reciter):
    with Server(reciter, *CPU) as server:
        browser.open(server.url)
        browser.submit("prompt", "[[answer]]")
        browser.await_text("conversation", "21 °C")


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
