"""API keys, addresses that other machines can reach, TLS, and web pages of other origins."""

import functools
import re
import shutil
import socket
import subprocess

import pytest
import requests
from harness import (
    CPU,
    FREE_PORTS,
    HEALTH,
    HELLO,
    NO_PROXY,
    ROOT,
    TINY,
    Process,
    Server,
    environment,
    parse_events,
    refusal,
    run_yoke,
    wait_until,
)

grpc = pytest.importorskip("grpc")

KEY = "k3y-of-the-test"
BEARER = {"Authorization": f"Bearer {KEY}"}
CHAT = {"messages": HELLO, "max_tokens": 2}
GUARDED = ["/metrics", "/status", "/topology", "/v1/models", "/absent"]
POSTED = ["/v1/completions", "/v1/chat/completions", "/v1/messages", "/v1/messages/count_tokens"]


@pytest.fixture(scope="module")
def key_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("credentials") / "api-key"
    path.write_bytes(b"\xef\xbb\xbf" + KEY.encode() + b"\r\n")
    return path


@pytest.fixture(scope="module", params=["file", "credential"])
def locked(request, key_file):
    options, variables = ["--api-key-file", key_file], {}
    if request.param == "credential":
        options, variables = [], {"CREDENTIALS_DIRECTORY": str(key_file.parent)}
    with Server(TINY, *CPU, *options, env=environment(**variables)) as running:
        yield running
        assert KEY not in running.log


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"Authorization": "Bearer "},
        {"Authorization": f"Bearer {KEY[:-1]}"},
        {"Authorization": f"Bearer {KEY}x"},
        {"Authorization": KEY},
        {"x-api-key": KEY.upper()},
    ],
)
def test_http_needs_the_key(locked, headers):
    replies = [locked.request("GET", path, headers=headers) for path in GUARDED]
    replies += [locked.request("POST", path, headers=headers, json=CHAT) for path in POSTED]
    for reply in replies:
        assert reply.status_code == 401 and reply.headers["WWW-Authenticate"] == "Bearer"
        assert "API key" in reply.json()["error"]["message"]
    assert replies[-1].json()["error"]["type"] == "authentication_error"


def test_no_body_is_read_without_the_key(locked):
    for path in ("/", "/health"):
        for body in (b"a", iter([b"a"])):
            assert locked.request("GET", path, data=body).status_code == 401


def test_the_key_opens_http_under_any_name(locked):
    elsewhere = {"Host": "llm.example", "Origin": "https://app.example"}
    for headers in (BEARER, {"authorization": f"bearer {KEY}"}, {"X-Api-Key": KEY} | elsewhere):
        assert locked.post(CHAT, headers=headers).status_code == 200
    assert locked.health() == "ok" and locked.request("GET", "/").status_code == 200


def test_grpc_needs_the_key(locked, key_file, connect, proto):
    client = connect(locked)
    calls = [
        lambda metadata: list(client.Generate(proto.GenerateRequest(**CHAT), metadata=metadata)),
        lambda metadata: client.Tokenize(proto.TokenizeRequest(text="a"), metadata=metadata),
        lambda metadata: client.Status(proto.StatusRequest(), metadata=metadata),
    ]
    for call in calls:
        assert call([("authorization", f"Bearer {KEY}")])
        for metadata in ([], [("authorization", "Bearer other")]):
            with pytest.raises(grpc.RpcError) as error:
                call(metadata)
            assert error.value.code() == grpc.StatusCode.UNAUTHENTICATED
    assert client.health() == "SERVING"
    assert "--api-key-file" in run_yoke("status", "--grpc", locked.grpc).stderr
    options = ["--grpc", locked.grpc, "--api-key-file", key_file, "--max-tokens", 3]
    assert run_yoke("chat", *options, stdin="Hi\n").returncode == 0


@pytest.mark.parametrize("content", [b"", b" \n", b"two words\n", "clé".encode(), b"k" * 5000])
def test_a_bad_key_file_stops_the_start(tmp_path, content):
    (tmp_path / "key").write_bytes(content)
    line = refusal("serve", TINY, *FREE_PORTS, "--api-key-file", tmp_path / "key")
    assert str(tmp_path / "key") in line and "words" not in line


@pytest.mark.parametrize("option, other", [("--http", "--grpc"), ("--grpc", "--http")])
def test_an_open_address_needs_a_key_or_consent(tmp_path, key_file, option, other):
    """The model is missing, so an address that passes is open only for a moment."""
    start = ["serve", tmp_path / "absent.gguf", option, "0.0.0.0:0", other, "127.0.0.1:0"]
    line = refusal(*start)
    assert option in line and "--api-key-file" in line and "--no-auth" in line
    assert "absent.gguf" in refusal(*start, "--no-auth")
    assert "absent.gguf" in refusal(*start, "--api-key-file", key_file)
    assert "so is an API key" in refusal(*start, "--no-auth", "--api-key-file", key_file)


@pytest.mark.parametrize(
    "headers, keyless, no_auth",
    [
        ({"Origin": "http://{own}"}, 200, 200),
        ({"Origin": "http://localhost:1", "Host": "localhost:1"}, 200, 200),
        ({"Host": "[::1]:8080"}, 200, 200),
        ({"Origin": "https://other.example"}, 403, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403, 403),
        ({"Origin": "null"}, 403, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403, 403),
        ({"Origin": "http://rebound.example", "Host": "rebound.example"}, 403, 403),
        ({"Host": "127.0.0.1.rebound.example"}, 403, 200),
    ],
)
def test_other_origins(server, open_server, headers, keyless, no_auth):
    for running, status in ((server, keyless), (open_server, no_auth)):
        own = running.url.removeprefix("http://")
        sent = {name: value.format(own=own) for name, value in headers.items()}
        for reply in (
            running.post(CHAT, headers=sent),
            running.request("GET", "/status", headers=sent),
        ):
            assert reply.status_code == status
            assert "Access-Control-Allow-Origin" not in reply.headers


@pytest.fixture(scope="module")
def open_server():
    with Server(TINY, *CPU, "--no-auth") as running:
        yield running


def test_grpc_refuses_a_web_page_too(server, connect, proto):
    with pytest.raises(grpc.RpcError) as error:
        connect(server).Status(proto.StatusRequest(), metadata=[("origin", "https://a.example")])
    assert error.value.code() == grpc.StatusCode.PERMISSION_DENIED


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    cert, key = folder / "cert.pem", folder / "key.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=yoke"
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*make.split(), *names, "-out", cert, "-keyout", key], check=True)
    return cert, key


def test_tls(certificate):
    cert, key = certificate
    with Server(TINY, *CPU, "--tls-cert", cert, "--tls-key", key) as running:
        trust = grpc.ssl_channel_credentials(cert.read_bytes())
        with grpc.secure_channel(running.grpc, trust, NO_PROXY) as channel:
            assert HEALTH[channel.unary_unary("/grpc.health.v1.Health/Check")(b"")] == "SERVING"
        assert "ready" in run_yoke("status", "--grpc", running.grpc, "--tls-ca", cert).stdout
        assert "--tls-ca" in run_yoke("status", "--grpc", running.grpc).stderr
    start = ["serve", TINY, *FREE_PORTS, "--tls-cert", cert]
    assert "need each other" in refusal(*start)
    assert "PEM" in refusal(*start, "--tls-key", cert)


@pytest.fixture
def proxy(locked, certificate, tmp_path):
    """The address of an nginx that has the manual's settings."""
    if not shutil.which("nginx"):
        pytest.skip("nginx is not on PATH")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    block = re.search("```nginx(.*?)```", (ROOT / "docs/access.md").read_text(), re.DOTALL)[1]
    for example, own in {
        "listen 443": f"listen 127.0.0.1:{port}",
        "/etc/ssl/certs/yoke.pem": certificate[0],
        "/etc/ssl/private/yoke.key": certificate[1],
        "http://127.0.0.1:8080": locked.url,
    }.items():
        assert example in block
        block = block.replace(example, str(own))
    kinds = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
    paths = "".join(f"{kind}_temp_path {kind};" for kind in kinds)
    (tmp_path / "conf").write_text(
        f"daemon off; pid pid; events {{}} http {{ access_log off; {paths} {block} }}"
    )
    with Process("-p", tmp_path, "-c", "conf", "-e", "stderr", program="nginx"):
        wait_until((tmp_path / "pid").exists)
        yield f"https://127.0.0.1:{port}"


def test_the_manuals_proxy(locked, certificate, proxy):
    body = CHAT | {"temperature": 0}
    with requests.Session() as client:
        client.trust_env, client.verify = False, str(certificate[0])
        ask = functools.partial(client.post, f"{proxy}/v1/chat/completions", timeout=60)
        assert ask(json=body).status_code == 401
        expected = locked.post(body, headers=BEARER).json()["choices"]
        assert ask(json=body, headers=BEARER).json()["choices"] == expected
        assert parse_events(ask(json=body | {"stream": True}, headers=BEARER).content)


def test_prompts_are_never_logged(connect, proto):
    secret = "Rumpelstiltskin"
    with Server(TINY, *CPU, "--expert-cache-slots", 8, "--context", 64) as running:
        for body in (
            {"prompt": secret},
            {"prompt": secret * 64},
            {"prompt": [secret, 1], "stop": secret},
            {"messages": [{"role": secret, "content": secret}], "max_tokens": 1},
        ):
            running.post(body)
        running.request("POST", f"/v1/completions?{secret}", data=f'{{"prompt": "{secret}')
        list(connect(running).Generate(proto.GenerateRequest(text=secret, max_tokens=1)))
        shown = [running.request("GET", path).text for path in ("/metrics", "/status")]
        assert running.stop() == 0 and "request 1:" in running.log
        assert secret not in "".join([running.log, *shown])
