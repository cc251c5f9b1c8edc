"""--add-model and --idle-unload. YOKE_SWAPS sets the number of swaps in the long test."""

import functools
import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import (
    CPU,
    FREE_PORTS,
    HELLO,
    TINY,
    YOKE,
    Process,
    Server,
    count_descriptors,
    frozen,
    memory_mib,
    parse_events,
    refusal,
    run_yoke,
    send,
    wait_until,
)
from test_images import MMPROJ, stripes, user
from test_metrics import scrape
from test_systemd import manager  # noqa: F401

grpc = pytest.importorskip("grpc")

FILES = {"a": TINY, "team/b": TINY.with_name("qwen35moe.gguf")}
SEEING = MMPROJ.with_name("qwen35moe.gguf")
SMALL = [*CPU, "--context", 256]
TWO = ["--alias", "a", "--add-model", f"team/b={FILES['team/b']}"]
GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}
# A worker that waits while the file `hold` exists, and fails while `fail` does.
GATE = """#!/bin/sh
while [ -e {folder}/hold ]; do sleep 0.05; done
[ -e {folder}/fail ] && exit 7
exec {worker} "$@"
"""


@functools.cache
def alone(name):
    """What a server with only that model replies."""
    with Server(FILES[name], *SMALL) as server:
        return server.choice(messages=HELLO, **GREEDY)["message"]


def ask(server, name):
    reply = server.complete(model=name, messages=HELLO, **GREEDY)
    assert reply["model"] == name
    return reply["choices"][0]["message"]


def look(server):
    return server.request("GET", "/status").json()


def await_state(server, state):
    wait_until(lambda: look(server)["state"] == f"STATE_{state}", 60)


def await_waiting(server, *counts):
    wait_until(lambda: tuple(m["waiting_requests"] for m in look(server)["models"]) == counts)


@pytest.fixture(scope="module")
def pair():
    assert alone("a") != alone("team/b")
    with Server(TINY, *SMALL, *TWO, "--worker-timeout", 600) as server:
        yield server


@pytest.fixture
def gated(tmp_path):
    """Gives servers whose workers obey GATE, with its files in `tmp_path`."""
    shutil.copy(YOKE, tmp_path)
    (tmp_path / "yoke-worker").write_text(GATE.format(folder=tmp_path, worker=f"{YOKE}-worker"))
    (tmp_path / "yoke-worker").chmod(0o755)
    return functools.partial(Server, TINY, *SMALL, *TWO, program=tmp_path / "yoke")


def test_both_models_are_listed_with_their_contexts():
    with Server(TINY, *CPU, *TWO) as server:
        models = server.request("GET", "/v1/models").json()["data"]
        assert [model["id"] for model in models] == list(FILES)
        for name in ("team/b", "team%2Fb"):
            assert server.request("GET", f"/v1/models/{name}").json() == models[1]
        ask(server, "team/b")
        assert look(server)["plan"]["context"] == models[1]["max_model_len"]


def test_every_api_picks_the_model(pair, connect, proto):
    for name in ("team/b", "a"):
        assert ask(pair, name) == alone(name)
    for name, path, body in [
        ("team/b", "/v1/completions", {"prompt": "Hi", "n": 3}),
        ("a", "/v1/responses", {"input": "Hi"}),
        ("team/b", "/v1/messages", {"messages": HELLO}),
    ]:
        reply = pair.request("POST", path, json=body | GREEDY | {"model": name})
        assert reply.json()["model"] == look(pair)["model"] == name
    for name, expected in [("", "a"), ("team/b", "team/b")]:
        list(connect(pair).Generate(proto.GenerateRequest(model=name, text="Hi", max_tokens=2)))
        assert [m["name"] for m in look(pair)["models"] if m["loaded"]] == [expected]
    for options, expected in [([], "a"), (["--alias", "team/b"], "team/b")]:
        run_yoke("chat", "--grpc", pair.grpc, "--max-tokens", 2, *options, stdin="Hi\n")
        assert look(pair)["model"] == expected


def test_an_unknown_name(pair, connect, proto):
    error = pair.post({"model": "c", "prompt": "Hi"}).json()["error"]
    assert error["code"] == "model_not_found" and "there are a, team/b" in error["message"]
    reply = pair.request("POST", "/v1/messages", json={"model": "c", "messages": HELLO})
    assert (reply.status_code, reply.json()["error"]["type"]) == (404, "not_found_error")
    assert pair.request("GET", "/v1/models/c").status_code == 404
    with pytest.raises(grpc.RpcError) as failure:
        connect(pair).Tokenize(proto.TokenizeRequest(model="c", text="Hi"))
    assert failure.value.code() == grpc.StatusCode.NOT_FOUND


def test_counting_and_bad_requests_cause_no_swap(pair):
    ask(pair, "a")
    loads, body = look(pair)["loads"], {"model": "team/b", "messages": HELLO}
    count = pair.request("POST", "/v1/messages/count_tokens", json=body).json()["input_tokens"]
    assert pair.request("POST", "/tokenize", json=body).json()["count"] == count
    reply = pair.post({"model": "team/b", "prompt": [1] * 300, "stream": True})
    assert reply.status_code == 400 and "prompt is too long" in reply.text
    assert look(pair)["loads"] == loads
    assert pair.complete(**body, max_tokens=1)["usage"]["prompt_tokens"] == count


def test_a_swap_waits_for_open_requests_and_later_ones_wait_for_it(pair):
    ask(pair, "team/b")
    start = time.monotonic()
    ask(pair, "a")
    time.sleep(time.monotonic() - start)  # Its turn lasts as long as the swap took.
    loads = int(look(pair)["loads"])
    with ThreadPoolExecutor(3) as pool:
        with frozen(pair.workers()[0]):
            first = pool.submit(ask, pair, "a")
            pair.await_requests(running=1)
            second = pool.submit(ask, pair, "team/b")
            await_waiting(pair, 0, 1)
            third = pool.submit(ask, pair, "a")
            await_waiting(pair, 1, 1)
            assert scrape(pair)["yoke_queued_requests",] == 2
        replies = [reply.result() for reply in (first, second, third)]
    assert replies == [alone("a"), alone("team/b"), alone("a")]
    assert int(look(pair)["loads"]) == loads + 2


def test_while_a_model_loads(gated, tmp_path, manager, connect):  # noqa: F811
    with gated("--parallel", 2, "--max-queue", 1, env=manager.env) as server:
        (tmp_path / "hold").touch()
        body = {"model": "team/b", "messages": HELLO, "stream": True} | GREEDY
        lines = {}
        for path, sign in [
            ("/v1/chat/completions", b": working"),
            ("/v1/messages", b"event: ping"),
        ]:
            lines[path] = server.request("POST", path, json=body, stream=True).iter_lines(1)
            assert sign in lines[path]
        with send(server, {"model": "team/b", "prompt": "Hi"}):
            await_waiting(server, 0, 3)
            assert server.post(body).status_code == 429
        await_waiting(server, 0, 2)

        await_state(server, "SWAPPING")
        assert server.request("GET", "/health").json() == {"status": "ok", "state": "swapping"}
        assert connect(server).health() == "SERVING"
        assert "team/b: swapping" in run_yoke("status", "--grpc", server.grpc).stdout
        fed = manager.count("WATCHDOG=1")
        wait_until(lambda: manager.count("WATCHDOG=1") >= fed + 2)
        (tmp_path / "hold").unlink()
        assert b"data: [DONE]" in lines["/v1/chat/completions"]
        assert b"event: message_stop" in lines["/v1/messages"]


def test_a_failed_load_costs_only_its_requests(gated, tmp_path):
    with gated() as server:
        (tmp_path / "fail").touch()
        body = {"model": "team/b", "prompt": "Hi"}
        reply = server.post(body)
        assert reply.status_code == 503 and "team/b cannot be loaded" in reply.text
        assert "cannot be loaded" in server.stream(**body)[-1]["error"]["message"]
        assert look(server)["models"][1]["error"] and server.workers() == []
        (tmp_path / "fail").unlink()
        for name in FILES:
            assert ask(server, name) == alone(name)
        assert look(server)["models"][1]["error"] == ""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_during_a_swap(gated, tmp_path, number):
    with gated("--drain-timeout", 600) as server:
        (tmp_path / "hold").touch()
        stream = server.post({"model": "team/b", "prompt": "Hi", "stream": True}, stream=True)
        await_state(server, "SWAPPING")
        wait_until(server.workers)
        assert server.stop(number) == 0
        assert "stopping" in parse_events(stream.content)[-1]["error"]["message"]
        wait_until(lambda: server.members() == [])


def test_an_idle_server_unloads_and_the_next_request_reloads(manager, connect):  # noqa: F811
    options = ["--alias", "a", "--idle-unload", 0.5, "--worker-timeout", 600]
    with Server(TINY, *SMALL, *options, env=manager.env) as server:
        for rounds in range(1, 3):
            await_state(server, "UNLOADED")
            assert ask(server, "a") == alone("a")
            await_state(server, "UNLOADED")
            assert server.workers() == [] and "plan" not in look(server)
            figures = scrape(server)
            assert figures["yoke_generated_tokens_total",] == rounds * GREEDY["max_tokens"]
            assert figures["yoke_loads_total",] == rounds + 1
        assert (figures["yoke_state", "unloaded"], figures["yoke_model_loaded", "a"]) == (1, 0)
        assert (server.health(), connect(server).health()) == ("ok", "SERVING")
        assert server.request("GET", "/v1/models/any").json()["max_model_len"] == 256
        fed = manager.count("WATCHDOG=1")
        wait_until(lambda: manager.count("WATCHDOG=1") >= fed + 2)
        assert manager.count("STATUS=no model is loaded") and manager.count("READY=1") == 1
        assert look(server)["state"] == "STATE_UNLOADED" and server.stop() == 0


def test_a_replaced_file_never_gets_tokens_of_the_old_one(tmp_path):
    (path := tmp_path / "a.gguf").symlink_to(TINY)
    with Server(path, *SMALL, "--idle-unload", 0.1) as server:
        await_state(server, "UNLOADED")
        path.unlink()
        assert "no such file" in server.post({"prompt": "Hi"}).text
        path.symlink_to(FILES["team/b"])
        reply = server.post({"prompt": "Hi"})
        assert reply.status_code == 503 and "send it again" in reply.text
        assert ask(server, "a") == alone("team/b")


def sees(server, name):
    reply = server.post({"model": name, "messages": [user("Hi", stripes(1))], "max_tokens": 1})
    assert reply.status_code == 200 or "the model takes only text" in reply.text, reply.text
    return reply.status_code == 200


def test_an_encoder_may_come_and_go_while_the_model_is_unloaded(tmp_path):
    (tmp_path / "a.gguf").symlink_to(SEEING)
    with Server(tmp_path / "a.gguf", *SMALL, "--image-tokens", 64, "--idle-unload", 0.1) as server:
        await_state(server, "UNLOADED")
        (tmp_path / MMPROJ.name).symlink_to(MMPROJ)
        reply = ask(server, "a")
        assert sees(server, "a")
        await_state(server, "UNLOADED")
        (tmp_path / MMPROJ.name).unlink()
        assert "send it again" in server.post({"prompt": "Hi"}).text
        assert ask(server, "a") == reply and not sees(server, "a")


@pytest.mark.parametrize(
    "checkpoint, options, expected",
    [
        (b"Tiny", [], [True, True]),
        (b"Huge", [], [True, False]),
        (b"Tiny", ["--mmproj", MMPROJ], [True, False]),
        (b"Tiny", ["--add-mmproj", "b=off"], [True, False]),
        (b"Tiny", ["--add-mmproj", f"b={MMPROJ}"], [False, True]),
        (b"Huge", ["--mmproj", "off", "--add-mmproj", f"b={MMPROJ}"], [False, True]),
    ],
)
def test_an_encoder_serves_only_its_own_model(tmp_path, checkpoint, options, expected):
    (tmp_path / MMPROJ.name).symlink_to(MMPROJ)
    (tmp_path / "a.gguf").symlink_to(SEEING)
    (tmp_path / "b.gguf").write_bytes(SEEING.read_bytes().replace(b"Tiny", checkpoint, 1))
    added = ["--add-model", f"b={tmp_path}/b.gguf", "--image-tokens", 64]
    with Server(tmp_path / "a.gguf", *SMALL, *added, *options) as server:
        assert [sees(server, "a"), sees(server, "b")] == expected


def test_a_companion_must_be_for_an_added_model():
    message = refusal("serve", TINY, *CPU, *FREE_PORTS, *TWO, "--add-mtp", "b=off")
    assert "no --add-model has the name b" in message


def test_the_settings_file(tmp_path):
    (tmp_path / "x=1, y.gguf").symlink_to(TINY)
    lines = [f"model = {TINY}", f"add-model = b={tmp_path}/x=1, y.gguf", f"add-model = c = {TINY}"]
    (tmp_path / "conf").write_text("\n".join([*lines, "idle-unload = 60"]))
    with Process("serve", "--config", tmp_path / "conf", *SMALL, *FREE_PORTS) as yoke:
        yoke.await_log("ready in .* s: qwen3moe, b, c on")


@pytest.mark.parametrize(
    "value, complaint",
    [
        (TINY, "use NAME=MODEL"),
        (f"qwen3moe={TINY}", "two models have the name qwen3moe"),
        ("b=/absent.gguf", "--add-model b: /absent.gguf"),
    ],
)
def test_a_wrong_model_stops_the_start(value, complaint):
    assert complaint in refusal("serve", TINY, *CPU, *FREE_PORTS, "--add-model", value)


def test_swaps_under_four_clients_lose_nothing_and_leak_nothing(connect, proto):
    """Each model has a client that streams over HTTP, and one that calls gRPC."""
    swaps, rounds = int(os.environ.get("YOKE_SWAPS", 15)), 5
    expected = {name: alone(name)["content"] or "" for name in FILES}
    with Server(TINY, *SMALL, *TWO, "--ranks", 2) as server, ThreadPoolExecutor(4) as pool:
        stub, pid = connect(server), server.process.pid

        def over_http(name):
            chunks = server.stream(model=name, messages=HELLO, **GREEDY)
            return "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)

        def over_grpc(name):
            settings = {"sampling": {"temperature": 0}, "max_tokens": 12, "ignore_eos": True}
            request = proto.GenerateRequest(model=name, messages=HELLO, **settings)
            return "".join(response.text for response in stub.Generate(request))

        def keep_asking(call, name, until_swaps):
            replies = []
            while not replies or int(look(server)["loads"]) - 1 < until_swaps:
                replies.append(call(name))
            assert set(replies) == {expected[name]}
            return len(replies)

        def settle():
            ask(server, "a")
            time.sleep(0.5)  # For the last connections to close.
            threads = len(os.listdir(f"/proc/{pid}/task"))
            return count_descriptors(pid), threads, round(memory_mib(pid, "RssAnon"), 1)

        figures, counts = [], []
        for done in range(1, rounds + 1):
            clients = [
                pool.submit(keep_asking, call, name, swaps * done // rounds)
                for call in (over_http, over_grpc)
                for name in FILES
            ]
            counts.append([client.result() for client in clients])
            figures.append(settle())
        status, served = look(server), [sum(column) for column in zip(*counts, strict=True)]
        print(f"{int(status['loads']) - 1} swaps; replies to each client: {served}")
        print(f"descriptors, threads and MiB after each fifth: {figures}")
        assert scrape(server)["yoke_requests_total", "finished"] == sum(served) + rounds
        assert status["restarts"] == "0" and len(server.members()) == 3
        wait_until(lambda: count_descriptors(pid) <= figures[0][0])
        assert figures[-1][2] <= figures[1][2] + 2
