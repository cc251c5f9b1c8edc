"""What a conversation becomes on its way to the chat template, and what else a model file sets."""

import json
import os

import pytest
from families import ANSWER, GRPC_TOOLS, OPENAI_TOOLS, PUBLISHED, cue, say
from harness import CPU, HELLO, TINY, error_lines, run_yoke

LATE_SYSTEM = [
    say("developer", "First."),
    say("system", "Second."),
    say("user", "Hi."),
    say("assistant", "Hello."),
    say("system", "Late."),
    say("user", "Bye."),
]


@pytest.fixture
def render(serve_family, proto, connect):
    def tokenize(family, messages, published=False, **fields):
        request = proto.TokenizeRequest(messages=messages, **fields)
        return connect(serve_family(family, published)).Tokenize(request).text

    return tokenize


@pytest.mark.parametrize(
    "family, expected",
    [
        ("qwen3", "[system]First.[system]Second.[user]Hi.[assistant]Hello.[system]Late.[user]Bye."),
        ("qwen3.5", "[system]First.\n\nSecond.[user]Hi.[assistant]Hello.[user]Late.\n\nBye."),
        ("deepseek-v4", "First.\n\nSecond.[user]Hi.[assistant]Hello.[user]Late.\n\nBye."),
    ],
)
def test_system_messages_are_folded_only_where_the_template_needs_it(render, family, expected):
    assert render(family, LATE_SYSTEM).startswith(expected + "[assistant]")


@pytest.mark.parametrize("family", PUBLISHED)
def test_published_templates_keep_a_late_system_message_in_its_place(render, family):
    text = render(family, LATE_SYSTEM, published=True)
    places = [text.index(message["content"]) for message in LATE_SYSTEM]
    assert places == sorted(places)


def test_any_other_failure_of_the_template_is_a_400_with_its_reason(serve_family):
    reply = serve_family("qwen3").post({"messages": [say("narrator", "Hi")], "stream": True})
    assert reply.status_code == 400
    assert "There is no role narrator" in reply.json()["error"]["message"]


def test_the_billing_header_never_reaches_the_model(render):
    def with_header(header):
        return render("qwen3", [say("system", header + "Be brief."), *HELLO])

    assert with_header("x-anthropic-billing-header: cch=a81f;\n") == with_header("")


def test_results_follow_the_order_of_their_calls(render):
    calls = [{"id": name, "name": name, "arguments": '{"z": 1, "a": 2}'} for name in "fg"]
    results = [say("tool", name.upper(), tool_call_id=name) for name in "gf"]
    messages = [*HELLO, say("assistant", "", reasoning="Hm.", tool_calls=calls), *results]
    text = render("qwen3", messages, tools=GRPC_TOOLS)
    assert text.startswith("[tools]" + json.dumps(OPENAI_TOOLS))
    assert '<think>Hm.</think><tool_call>{"name": "f", "arguments": {"z": 1, "a": 2}}' in text
    assert text.endswith("</tool_call>[tool]F[tool]G[assistant]")
    # Llama's template takes one call in a message.
    call = '[assistant]{"name": "%s", "parameters": {"z": 1, "a": 2}}[tool]%s'
    assert render("llama3", messages).endswith(
        call % ("f", "F") + call % ("g", "G") + "[assistant]"
    )


def test_a_last_message_can_be_continued(render):
    messages = [*HELLO, say("assistant", "Well, ")]
    assert render("qwen3.5", messages, continue_last_message=True) == "[user]Hello[assistant]Well, "


@pytest.mark.parametrize(
    "parameters, ending",
    [
        ({}, "<think>\n"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "<think></think>"),
        ({"reasoning_effort": "none"}, "<think></think>"),
        ({"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": 1}}, "<think>\n"),
    ],
)
def test_switching_thinking(serve_family, parameters, ending):
    usage = serve_family("qwen3.5").complete(messages=HELLO, max_tokens=0, **parameters)["usage"]
    assert usage["prompt_tokens"] == len("[user]Hello[assistant]" + ending)  # A token for a byte.


def test_a_request_overrides_the_sampling_of_the_model_file(serve_family):
    def answer(**sampling):
        choice = serve_family("qwen3").choice(messages=cue("answer"), max_tokens=20, **sampling)
        return choice["message"]["content"]

    assert answer() == ANSWER != answer(temperature=1, seed=1)


def test_run_shows_the_reasoning_apart(reciter, tmp_path):
    template = tmp_path / "bare.jinja"
    template.write_text("{{ messages[0].content }}<think>")
    result = run_yoke("run", reciter, *CPU, "--chat-template", template, "--prompt", "[[qwen3.5]]")
    assert result.stdout.startswith("I will look.") and "Two towns" in result.stderr


@pytest.mark.parametrize("source, reason", [(None, "No such file"), ("\n{% if", "at line 2")])
def test_a_bad_template_file_is_named_at_the_start(tmp_path, source, reason):
    template = tmp_path / "chat.jinja"
    if source:
        template.write_text(source)
    result = run_yoke("run", TINY, *CPU, "--chat-template", template, "--prompt", "Hi")
    (line,) = error_lines(result.stderr)
    assert result.returncode == 1 and os.fspath(template) in line and reason in line
