"""--cors-origin. test_access.py has what happens without it."""

import functools
import http.server
import json
import threading

import pytest
from harness import CPU, FREE_PORTS, HELLO, TINY, Server, parse_events, refusal
from test_page import browser  # noqa: F401

CHAT = {"messages": HELLO, "max_tokens": 3}
BEARER = {"Authorization": "Bearer sesame"}
ALLOW = "Access-Control-Allow-Origin"


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    """The port of a web server that has only an empty listing."""
    handler = functools.partial(
        http.server.SimpleHTTPRequestHandler, directory=tmp_path_factory.mktemp("pages")
    )
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as site:
        threading.Thread(target=site.serve_forever).start()
        yield site.server_port
        site.shutdown()


@pytest.fixture(scope="module")
def key_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("key") / "key"
    path.write_text("sesame")
    return path


@pytest.fixture(scope="module", params=["keyless", "locked"])
def allowing(request, pages, key_file):
    options = ["--cors-origin", "app://notes,HTTPS://App.example:443/"]
    options += ["--cors-origin", f"http://localhost:{pages}"]
    options += ["--api-key-file", key_file] * (request.param == "locked")
    with Server(TINY, *CPU, "--ranks", 1, *options) as running:
        running.is_locked = request.param == "locked"
        yield running


def preflight(server, origin):
    asked = {
        "Origin": origin,
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization,x-stainless-os",
    }
    return server.request("OPTIONS", "/v1/chat/completions", headers=asked)


@pytest.mark.parametrize("origin", ["app://notes", "https://app.example"])
def test_a_named_origin(allowing, origin):
    reply = preflight(allowing, origin)
    assert (reply.status_code, reply.headers[ALLOW]) == (204, origin)
    assert "POST" in reply.headers["Access-Control-Allow-Methods"]
    assert reply.headers["Access-Control-Allow-Headers"] == "authorization,x-stainless-os"

    page = {"Origin": origin, "Sec-Fetch-Site": "cross-site"}
    for body, key, status in [
        (CHAT, BEARER, 200),
        (CHAT | {"stream": True}, BEARER, 200),
        (CHAT | {"n": 0}, BEARER, 400),
        ({"prompt": "a" * 2**24}, BEARER, 413),
        (CHAT, {}, 401 if allowing.is_locked else 200),
    ]:
        reply = allowing.post(body, headers=page | key)
        assert (reply.status_code, reply.headers[ALLOW]) == (status, origin)
        assert reply.headers["Vary"] == "Origin"


@pytest.mark.parametrize(
    "origin", ["null", "http://app.example", "https://app.example.com", "https://app.example:8443"]
)
def test_any_other_origin(allowing, origin):
    asked, posted = preflight(allowing, origin), allowing.post(CHAT, headers={"Origin": origin})
    assert (asked.status_code, posted.status_code) == (403, 401 if allowing.is_locked else 403)
    assert ALLOW not in asked.headers and ALLOW not in posted.headers


def test_the_default_is_closed(server):
    reply = preflight(server, "app://notes")
    assert reply.status_code == 403 and "--cors-origin" in reply.text and ALLOW not in reply.headers


@pytest.mark.parametrize("origin", ["*", "null", "app.example", "https://a.example/chat"])
def test_what_is_no_origin_stops_the_start(origin):
    assert "--cors-origin" in refusal("serve", TINY, *FREE_PORTS, "--cors-origin", origin)


def test_a_key_permits_all_origins(key_file, tmp_path):
    (tmp_path / "conf").write_text(f"cors-origin = app://notes, *\napi-key-file = {key_file}\n")
    with Server(TINY, *CPU, "--ranks", 1, "--config", tmp_path / "conf") as server:
        assert preflight(server, "https://any.example").headers[ALLOW] == "https://any.example"


def test_only_a_page_of_a_named_origin_streams_a_reply(allowing, pages, browser):  # noqa: F811
    options = {
        "method": "POST",
        "headers": BEARER | {"Content-Type": "application/json"},
        "body": json.dumps(CHAT | {"stream": True}),
    }
    script = f"""fetch("{allowing.url}/v1/chat/completions", {json.dumps(options)})
        .then(reply => reply.text(), error => error.name)"""
    browser.open(f"http://localhost:{pages}/")
    assert parse_events(browser.evaluate(script).encode())[-1]["choices"][0]["finish_reason"]
    browser.open(f"http://127.0.0.1:{pages}/")
    assert browser.evaluate(script) == "TypeError"
