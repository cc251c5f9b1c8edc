"""Images in prompts. tests/data/images has the models, and what Transformers computes for them."""

import base64
import json
import operator
import os
import shutil
import signal
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import CPU, ROOT, TINY, Server, refusal, run_yoke, wait_until
from scoring import F16_CACHE, assert_close
from synthetic_images import png, write_encoder

DATA = ROOT / "tests/data/images"
MMPROJ = DATA / "mmproj-F16.gguf"
NAMES = ["qwen35moe", "qwen4exp"]
CASES = {name: json.loads((DATA / f"{name}.json").read_text()) for name in NAMES}
SIZES = ["--context", 1024, "--image-tokens", 96, "--conversation-cache-mib", 64]
SPLITS = ["tensor", "layer", "expert"]
CACHED = ["--expert-cache-slots", 6, "--prompt-path"]
SETTINGS = {
    "cpu1": [*CPU, "--ranks", 1],
    **{
        f"cpu{n}-{split}": [*CPU, "--ranks", n, "--split", split]
        for n in (2, 3)
        for split in SPLITS
    },
    "cpu1-borrowed": [*CPU, "--ranks", 1, *CACHED, "borrowed"],
    "cpu2-shared": [*CPU, "--ranks", 2, *CACHED, "shared"],
    "gpu1": ["--devices", "0"],
    "gpu1-borrowed": ["--devices", "0", *CACHED, "borrowed"],
    **{f"nccl2-{split}": ["--devices", "0,0", "--split", split] for split in SPLITS},
}


def stripes(number, **options):
    return png(256, 256, lambda x, y: x * number + y, **options)


def load(parts):
    return [(DATA / p).read_bytes() if p.endswith((".png", ".jpg")) else p for p in parts]


def openai_part(part):
    if isinstance(part, str):
        return {"type": "text", "text": part}
    url = "data:image/png;base64," + base64.b64encode(part).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def anthropic_part(part):
    if isinstance(part, str):
        return {"type": "text", "text": part}
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(part).decode()}
    return {"type": "image", "source": source}


def user(*parts, form=openai_part):
    return {"role": "user", "content": [form(part) for part in parts]}


def grpc_message(proto, parts):
    message = proto.Message(role="user")
    for part in parts:
        if isinstance(part, str):
            message.content += part
        else:
            message.images.add(data=part, offset=len(message.content.encode()))
    return message


def ask(server, *messages, count=4):
    """The greedy tokens, the three best log-probabilities at each, and the usage."""
    options = {"temperature": 0, "ignore_eos": True, "logprobs": True, "top_logprobs": 3}
    reply = server.complete(messages=messages, max_tokens=count, return_token_ids=True, **options)
    (choice,) = reply["choices"]
    best = [top["logprob"] for row in choice["logprobs"]["content"] for top in row["top_logprobs"]]
    return choice["token_ids"], best, reply["usage"]


def cached(usage):
    return usage["prompt_tokens_details"]["cached_tokens"]


def assert_replies_match(server, cases):
    """Asks all at once, so that steps cut through several images."""

    def run(case):
        return ask(server, user(*load(case["parts"])), count=len(case["reply"]))

    with ThreadPoolExecutor(len(cases)) as pool:
        replies = list(pool.map(run, cases))
    actual, expected = [], []
    for case, (tokens, best, usage) in zip(cases, replies, strict=True):
        assert (tokens, usage["prompt_tokens"]) == (case["reply"], len(case["prompt"]))
        actual += best
        expected += [logprob for row in case["top"][-len(tokens) :] for _, logprob in row]
    assert_close(actual, expected, F16_CACHE)


def serve(name, *options):
    return Server(DATA / f"{name}.gguf", *SIZES, *options)


@pytest.fixture(scope="module", params=NAMES)
def seeing(request):
    with serve(request.param, *SETTINGS["cpu1"]) as server:
        server.cases = CASES[request.param]
        yield server


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "setting", [pytest.param(s, marks=[pytest.mark.gpu] * ("cpu" not in s)) for s in SETTINGS]
)
def test_replies_match_transformers(name, setting):
    with serve(name, *SETTINGS[setting]) as server:
        assert_replies_match(server, list(CASES[name].values()))
        assert_replies_match(server, list(CASES[name].values()))  # From the cache.


@pytest.mark.parametrize("case", CASES[NAMES[0]])
def test_every_row_of_a_prompt_matches_transformers(seeing, connect, proto, case):
    case = seeing.cases[case]
    messages = [grpc_message(proto, load(case["parts"]))]
    request = proto.GenerateRequest(messages=messages, echo=True, logprobs=20, max_tokens=0)
    (response,) = connect(seeing).Generate(request)
    assert response.prompt.token_ids == case["prompt"]
    actual, expected = [], []
    for found, wanted in zip(response.prompt.logprobs[1:], case["top"], strict=False):
        logprobs = {token.id: token.logprob for token in found.top}
        actual += [logprobs[token] for token, _ in wanted]
        expected += [logprob for _, logprob in wanted]
    assert_close(actual, expected, F16_CACHE)

    tokenized = connect(seeing).Tokenize(proto.TokenizeRequest(messages=messages))
    assert tokenized.token_ids == case["prompt"]
    assert "<|vision_start|><|image_pad|><|vision_end|>" in tokenized.text


@pytest.mark.gpu
def test_an_encoder_of_the_real_widths_matches_the_cpus(tmp_path):
    write_encoder(tmp_path / "wide.gguf", output_width=64, layers=2)
    images = [png(1000, 600, lambda x, y: x * y // 99), stripes(1), stripes(9)]

    def scores(setting):
        options = [*SETTINGS[setting], "--context", 1024, "--mmproj", tmp_path / "wide.gguf"]
        with Server(DATA / "qwen35moe.gguf", *options) as server:
            return np.array([ask(server, user(image), count=1)[1] for image in images])

    expected = scores("cpu1")
    assert np.abs(expected[1] - expected[2]).max() > F16_CACHE["limit"]
    assert_close(scores("gpu1").ravel(), expected.ravel(), F16_CACHE)


def test_results_do_not_depend_on_where_steps_cut_images(seeing):
    """More images are under way than a rank keeps, and each prompt's are cut elsewhere."""
    messages = [user("x" * 9 * i, *(stripes(10 + 6 * i + j) for j in range(6))) for i in range(6)]
    with ThreadPoolExecutor(len(messages)) as pool:
        together = list(pool.map(lambda message: ask(seeing, message)[:2], messages))
    name = seeing.status()["model"]
    with serve(name, *CPU, "--ranks", 1, "--parallel", 1) as alone:
        assert together == [ask(alone, message)[:2] for message in messages]


@pytest.mark.parametrize("text", [186, 185, 248, 249])
def test_a_step_may_end_at_or_just_within_an_image(seeing, connect, proto, text):
    """With these lengths, the first 256 rows take all but one of its rows, all, one or none."""

    def scores(server):
        messages = [grpc_message(proto, ["x" * text, stripes(1), "y"])]
        request = proto.GenerateRequest(messages=messages, echo=True, logprobs=0, max_tokens=0)
        (response,) = connect(server).Generate(request)
        return [row.token.logprob for row in response.prompt.logprobs]

    assert seeing.status()["plan"]["step_rows"] == 256
    with serve(seeing.status()["model"], *CPU, "--ranks", 1, *CACHED, "cpu") as other:
        assert scores(seeing) == scores(other)


def test_the_cache_knows_an_image_by_its_pixels(seeing):
    first = ask(seeing, user(stripes(2), "What is it?"))
    again = ask(seeing, user(stripes(2, comment=b"another file"), "What is it?"))
    assert again[:2] == first[:2]
    assert cached(again[2]) == first[2]["prompt_tokens"] - 1
    assert cached(ask(seeing, user(stripes(2), "Where?"))[2]) > 64

    reply = {"role": "assistant", "content": "Stripes."}
    later = ask(seeing, user(stripes(2), "What is it?"), reply, user(stripes(3)))
    assert cached(later[2]) >= first[2]["prompt_tokens"] - 1

    last_pixel = png(256, 256, lambda x, y: x * 2 + y + 99 * (x == y == 255))
    other = ask(seeing, user(last_pixel, "What is it?"))
    assert cached(other[2]) <= len("<user\n<") and other[1] != first[1]


def test_text_cannot_pass_for_an_image(seeing):
    ask(seeing, user(stripes(4), "?"))
    spelt = "<|vision_start|>" + "<|image_pad|>" * 64 + "<|vision_end|>?"
    assert cached(ask(seeing, user(spelt))[2]) <= len("<user\n<")
    assert ask(seeing, user(spelt, stripes(4)))[2]["prompt_tokens"] > 128


def test_anthropic_routes_take_images_in_messages_and_results(seeing):
    case = seeing.cases["two"]
    body = {"messages": [user(*load(case["parts"]), form=anthropic_part)], "temperature": 0}
    count = seeing.request("POST", "/v1/messages/count_tokens", json=body).json()
    assert count == {"input_tokens": len(case["prompt"])}
    reply = seeing.request("POST", "/v1/messages", json=body | {"max_tokens": 3}).json()
    same = seeing.choice(messages=[user(*load(case["parts"]))], temperature=0, max_tokens=3)
    assert reply["content"][0]["text"] == same["message"]["content"]

    def tokens_with(*content):
        result = {"type": "tool_result", "tool_use_id": "a", "content": list(content)}
        body = {"messages": [{"role": "user", "content": [result]}]}
        return seeing.request("POST", "/v1/messages/count_tokens", json=body).json()["input_tokens"]

    assert tokens_with(anthropic_part(stripes(1))) == tokens_with() + 66


def test_responses_take_images_in_messages_and_results(seeing):
    def responses_part(part):
        if isinstance(part, str):
            return {"type": "input_text", "text": part}
        return {"type": "input_image", "image_url": openai_part(part)["image_url"]["url"]}

    def respond(item):
        body = {"input": [item], "temperature": 0, "max_output_tokens": 3}
        return seeing.request("POST", "/v1/responses", json=body).json()

    parts = load(seeing.cases["two"]["parts"])
    same = seeing.choice(messages=[user(*parts)], temperature=0, max_tokens=3)
    (message,) = respond(user(*parts, form=responses_part))["output"]
    assert message["content"][0]["text"] == same["message"]["content"]

    def tokens_with(*output):
        result = {"type": "function_call_output", "call_id": "a", "output": list(output)}
        return respond(result)["usage"]["input_tokens"]

    assert tokens_with(responses_part(stripes(1))) == tokens_with() + 66


def test_run_takes_image_files(seeing):
    *files, text = seeing.cases["two"]["parts"]
    options = [word for name in files for word in ("--image", DATA / name)]
    model = DATA / f"{seeing.status()['model']}.gguf"
    result = run_yoke("run", *options, model, *CPU, *SIZES, "--prompt", text, "--max-tokens", 3)
    same = seeing.choice(messages=[user(*load(files), text)], temperature=0, max_tokens=3)
    assert (result.returncode, result.stdout.strip()) == (0, same["message"]["content"].strip())
    assert (
        "vision encoder"
        not in run_yoke("run", model, *CPU, "--prompt", "", "--max-tokens", 1).stderr
    )


@pytest.mark.parametrize("split", SPLITS)
def test_an_image_request_resumes_on_new_workers(split):
    cases = list(CASES["qwen4exp"].values())
    with serve("qwen4exp", *SETTINGS[f"cpu2-{split}"]) as server, ThreadPoolExecutor(1) as pool:
        assert_replies_match(server, cases[:2])
        first, second = server.workers()
        os.kill(second, signal.SIGSTOP)
        replies = pool.submit(assert_replies_match, server, cases)
        counts = operator.itemgetter("running_requests", "queued_requests")
        wait_until(lambda: sum(counts(server.status())) == len(cases))
        os.kill(first, signal.SIGKILL)
        replies.result()
        assert int(server.status()["restarts"]) == 1


@pytest.mark.parametrize("split", ["tensor", "layer"])
def test_drafts_from_a_head_change_no_reply_to_an_image(tmp_path, split):
    for path in (DATA / "qwen4exp.gguf", MMPROJ, DATA.parent / "drafts/mtp-qwen4exp-images.gguf"):
        (tmp_path / path.name).symlink_to(path)
    command = [tmp_path / "qwen4exp.gguf", *SIZES, *SETTINGS[f"cpu2-{split}"], "--kv", "int8"]
    messages = [user(stripes(5), question) for question in ("What?", "Where?", "What?")]
    with Server(*command, "--speculate", "off") as plain:
        expected = [ask(plain, message, count=30) for message in messages]
    with Server(*command, "--speculate", "on") as server:
        assert [ask(server, message, count=30) for message in messages] == expected
        status = server.status()
    assert status["plan"]["draft_head"] and int(status["drafts"]["drafted_tokens"]) > 0


def claiming(width, height):
    return stripes(1)[:16] + struct.pack(">II", width, height) + stripes(1)[24:]


@pytest.mark.parametrize(
    "parts, message",
    [
        ([stripes(1), b"GIF89a"], "the request's image 2 is neither a PNG nor a JPEG file"),
        ([stripes(1)[:-20]], "image 1 is a PNG file that is cut short"),
        ([claiming(300, 300)], "image 1 cannot be decoded"),
        ([claiming(60000, 60000)], "is 60000 by 60000 pixels, but the limit is 50331648"),
        ([claiming(7000, 7000)] * 11, "more than 500000000 pixels together"),
        ([stripes(1) + bytes(10 << 20)], "bytes, but the limit is 10485760"),
        ([claiming(9, 9)] * 101, "more than 100 images"),
        ([claiming(300, 300)] * 13, "context length is 1024"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_images_are_refused_on_all_routes(seeing, connect, proto, parts, message):
    for path, form in [("/v1/chat/completions", openai_part), ("/v1/messages", anthropic_part)]:
        reply = seeing.request("POST", path, json={"messages": [user(*parts, form=form)]})
        assert reply.status_code == 400 and message in reply.json()["error"]["message"]
    with pytest.raises(Exception, match=message):
        list(connect(seeing).Generate(proto.GenerateRequest(messages=[grpc_message(proto, parts)])))


@pytest.mark.parametrize("offsets", [[-1], [4], [2], [1, 0]])
def test_offsets_must_be_in_order_and_between_characters(seeing, connect, proto, offsets):
    images = [proto.Image(data=stripes(1), offset=offset) for offset in offsets]
    messages = [proto.Message(role="user", content="aé", images=images)]
    with pytest.raises(Exception, match=f"has the offset {offsets[-1]}"):
        connect(seeing).Tokenize(proto.TokenizeRequest(messages=messages))


def test_no_url_is_fetched(seeing):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.png"
        for path, part, message in [
            ("chat/completions", {"image_url": {"url": url}}, "fetches no images"),
            ("chat/completions", {"image_url": "data:image/png;base64,?"}, "not valid base64"),
            ("messages", {"source": {"type": "url", "url": url}}, "fetches no images"),
        ]:
            content = [part | {"type": "image" if "source" in part else "image_url"}]
            body = {"messages": [{"role": "user", "content": content}]}
            reply = seeing.request("POST", f"/v1/{path}", json=body)
            assert reply.status_code == 400 and message in reply.text
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(
    "template, message",
    [("{{ messages[0].role }}", "drops the request's image 1"), ("{{ messages }}" * 2, "repeats")],
)
def test_a_template_must_show_each_image_once(tmp_path, template, message):
    (tmp_path / "chat.jinja").write_text(template)
    with serve("qwen35moe", *CPU, "--chat-template", tmp_path / "chat.jinja") as server:
        reply = server.post({"messages": [user(stripes(1))]})
        assert reply.status_code == 400 and message in reply.text


@pytest.mark.parametrize(
    "model, options", [(TINY, []), (DATA / "qwen4exp.gguf", ["--mmproj", "off"])]
)
def test_without_an_encoder_images_are_refused(model, options):
    with Server(model, *CPU, "--context", 256, *options) as server:
        reply = server.post({"messages": [user("Hello", stripes(1))]})
        assert reply.status_code == 400 and "the model takes only text" in reply.text
        assert server.status()["plan"]["image_tokens"] == 0


def plan(model, *options):
    result = run_yoke("plan", model, *CPU, "--ranks", 1, "--context", 4096, "--json", *options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout), result.stderr


def test_the_encoder_is_found_or_named(tmp_path):
    (tmp_path / "Q4_0").mkdir()
    model = shutil.copy(DATA / "qwen35moe.gguf", tmp_path / "Q4_0/tiny-Q4_0.gguf")
    assert plan(model)[0]["image_tokens"] == 0
    assert plan(model, "--mmproj", MMPROJ)[0]["image_tokens"] == 2048
    (tmp_path / "yoke.conf").write_text(f"mmproj = {MMPROJ}\nimage-tokens = 100\n")
    assert plan(model, "--config", tmp_path / "yoke.conf")[0]["image_tokens"] == 100

    (tmp_path / "mmproj-F16.gguf").write_bytes(MMPROJ.read_bytes()[:5000])
    sizes, log = plan(model)
    assert sizes["image_tokens"] == 0 and "warning: images are off" in log
    shutil.copy(MMPROJ, tmp_path / "mmproj-other-F16.gguf")
    (tmp_path / "other-Q4_0.gguf").touch()
    sizes, log = plan(model)
    assert sizes["image_tokens"] == 0 and "mmproj-other-F16.gguf is not used, since its" in log
    shutil.copy(MMPROJ, tmp_path / "mmproj-F32.gguf")
    assert f"the vision encoder is {tmp_path}/mmproj-F32.gguf" in plan(model)[1]


def test_the_plan_counts_the_encoder():
    def total_bytes(*options):
        (rank,) = plan(DATA / "qwen35moe.gguf", *options)[0]["ranks"]
        return int(rank["memory"]["total_bytes"])

    without = total_bytes("--mmproj", "off")
    assert without + MMPROJ.stat().st_size < total_bytes("--image-tokens", 64) < total_bytes()
    limit = ["--context", 4096, "--ram-mib", without // 2**20 + 8]
    assert "--mmproj off" in refusal("plan", DATA / "qwen35moe.gguf", *CPU, "--ranks", 1, *limit)


def with_number(key, value):
    head, _, tail = MMPROJ.read_bytes().partition(key.encode())
    return head + key.encode() + tail[:4] + struct.pack("<I", value) + tail[8:]


@pytest.mark.parametrize(
    "data, message",
    [
        (TINY.read_bytes(), "this is no mmproj file"),
        (MMPROJ.read_bytes().replace(b"qwen3vl_", b"qwen2vl_"), 'type is "qwen2vl_merger"'),
        (MMPROJ.read_bytes().replace(b"mm.2.bias", b"mm.3.bias"), '"mm.2.bias" is missing'),
        (with_number("projection_dim", 128), "its rows are 128 wide, and this model's 64"),
        (with_number("head_count", 5), "5 heads share a width of 96"),
        (with_number("patch_size", 8), "has the shape [96, 3, 16, 16]"),
        (with_number("block_count", 1), 'unknown tensor "v.blk.1.'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_named_encoder_must_suit_the_model(tmp_path, data, message):
    (tmp_path / "a.gguf").write_bytes(data)
    assert message in refusal("plan", DATA / "qwen4exp.gguf", "--mmproj", tmp_path / "a.gguf")


def test_a_model_must_suit_a_named_encoder():
    assert "qwen3moe takes no images" in refusal("plan", TINY, "--mmproj", MMPROJ)
    textual = TINY.with_name("qwen35moe.gguf")
    assert "lacks <|vision_start|>" in refusal("plan", textual, "--mmproj", MMPROJ)
    assert "no such file" in refusal("plan", textual, "--mmproj", DATA / "typo.gguf")
