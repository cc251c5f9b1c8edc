"""No history is fatal, and what a request asks for is done under any of its usual names."""

import json

import pytest
from families import ANTHROPIC_TOOLS, OPENAI_TOOLS, cue, say
from harness import HELLO

PNG = {"type": "base64", "media_type": "image/png", "data": "iVBORw0KGgo="}
PDF = {"type": "base64", "media_type": "application/pdf", "data": "JVBERi0x" * 2000}
USE = {"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "Oslo"}}


@pytest.fixture(scope="module")
def chat(serve_family):
    return serve_family("qwen3.5")


def prompt_tokens(chat, **body):
    """The model has a token for each byte."""
    return chat.complete(**{"messages": HELLO, "max_tokens": 0} | body)["usage"]["prompt_tokens"]


def count_tokens(chat, **body):
    reply = chat.request("POST", "/v1/messages/count_tokens", json={"messages": HELLO} | body)
    assert reply.status_code == 200, reply.text
    return reply.json()["input_tokens"]


def tool_round(result="ok", **function):
    call = {"id": "c1", "type": "function", "function": {"name": "weather"} | function}
    return [say("assistant", None, tool_calls=[call]), say("tool", result, tool_call_id="c1")]


def with_result(content, *more):
    result = {"type": "tool_result", "tool_use_id": "c1", "content": content}
    return [*HELLO, say("assistant", [USE]), say("user", [result, *more])]


@pytest.mark.parametrize(
    "odd, clean",
    [
        (tool_round(arguments='{"city": "Os'), tool_round(arguments="{}")),
        (tool_round(arguments=None), tool_round(arguments="{}")),
        (tool_round(arguments="null"), tool_round(arguments="{}")),
        (tool_round(arguments="[1]"), tool_round(arguments="{}")),
        (tool_round(arguments=json.dumps('{"days": 2}')), tool_round(arguments={"days": 2})),
        (tool_round(name=None), tool_round(name="")),
        (tool_round(None), tool_round("")),
        (tool_round({"a": [1]}), tool_round('{"a":[1]}')),
        (tool_round([{"a": 1}, "b"]), tool_round('{"a":1}\nb')),
        (tool_round("cut \ud83d, \ude00 and 😀"), tool_round("cut \ufffd, \ufffd and 😀")),
        (tool_round(arguments='{"a": "\\ud83d"}'), tool_round(arguments={"a": "\ufffd"})),
        ([say("assistant", [{"type": "refusal", "refusal": "No."}])], [say("assistant", "No.")]),
        ([say("assistant", None, refusal="No.", audio={"id": "a"})], [say("assistant", "No.")]),
        (
            [say("assistant", None, function_call={"name": "weather"}), say("function", "ok")],
            tool_round(),
        ),
    ],
)
def test_an_odd_message_is_read_as_a_clean_one(chat, odd, clean):
    sizes = [prompt_tokens(chat, messages=[*HELLO, *m], tools=OPENAI_TOOLS) for m in (odd, clean)]
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize("published", [False, True])
@pytest.mark.parametrize("family", ["qwen3.5", "llama3", "deepseek-v4"])
def test_a_history_without_the_user_is_served(serve_family, family, published):
    messages = [say("system", "Be brief."), *tool_round("[[answer]]")]
    choice = serve_family(family, published).choice(messages=messages, tools=OPENAI_TOOLS)
    assert "21" in choice["message"]["content"]


@pytest.mark.parametrize(
    "block, text",
    [
        ({"type": "tool_reference", "tool_name": "weather"}, "[The tool weather is available.]"),
        (
            {
                "type": "search_result",
                "source": "s",
                "title": "t",
                "content": [{"type": "text", "text": "x"}],
            },
            "title: t\nsource: s\nx",
        ),
        (
            {"type": "document", "source": {"type": "text", "data": "x"}, "title": "t"},
            "title: t\nx",
        ),
        ({"type": "document", "source": {"type": "content", "content": "x"}}, "x"),
        ({"type": "compaction", "content": "So far."}, "So far."),
    ],
)
def test_blocks_with_text_show_it(chat, block, text):
    assert count_tokens(chat, messages=with_result([block])) == count_tokens(
        chat, messages=with_result(text)
    )


@pytest.mark.parametrize(
    "block",
    [
        {"type": "image", "source": PNG},
        {"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}},
        {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "?" * 9000}},
        {"type": "document", "source": PDF},
        {"type": "file", "file": {"filename": "a.pdf", "file_data": PDF["data"]}},
        {"type": "input_audio", "input_audio": {"format": "wav", "data": PDF["data"]}},
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "q"}},
        {"type": "web_search_tool_result", "content": [{"encrypted_content": PDF["data"]}]},
        {"type": "mcp_tool_result", "tool_use_id": "s", "content": "x"},
        {"type": "container_upload", "file_id": "f"},
        {"type": "of_a_later_year"},
        {"type": "text"},
    ],
    ids=lambda block: block["type"],
)
def test_other_blocks_in_a_history_become_a_short_note(chat, block):
    for make in (
        with_result,
        lambda blocks: [say("user", blocks), say("assistant", "So."), *HELLO],
    ):
        added = count_tokens(chat, messages=make([block])) - count_tokens(chat, messages=make([]))
        assert 20 < added < 200


def test_a_tools_image_in_the_users_name_becomes_a_note(chat):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + PNG["data"]}}
    sizes = [
        prompt_tokens(chat, messages=[*HELLO, *tool_round(), say("user", parts)])
        for parts in ([image], [])
    ]
    assert 20 < sizes[0] - sizes[1] < 200


@pytest.mark.parametrize("tag", ["system-reminder", "reminder source=x", "environment_details"])
def test_reminders_after_a_result_join_it(chat, tag):
    note = f"<{tag}>Keep the list.</{tag.split()[0]}>"
    joined = count_tokens(chat, messages=with_result("ok\n\n" + note))
    assert count_tokens(chat, messages=with_result("ok", {"type": "text", "text": note})) == joined
    assert count_tokens(chat, messages=[*with_result("ok"), say("system", note)]) == joined
    words = with_result("ok", {"type": "text", "text": note + "!"})
    assert count_tokens(chat, messages=words) == joined + len("[user]!") - len("\n\n")


@pytest.mark.parametrize("reminder", ["system", "developer"])
def test_a_reminder_keeps_the_reasoning_and_the_cache(serve_family, reminder):
    chat = serve_family("qwen3.5", published=True)
    messages = [say("user", reminder), *tool_round()]
    messages[1]["reasoning_content"] = "Let me see. " * 20
    before = prompt_tokens(chat, messages=messages, tools=OPENAI_TOOLS, max_tokens=1)
    usage = chat.complete(
        messages=[*messages, say(reminder, "Keep the list.")], tools=OPENAI_TOOLS, max_tokens=1
    )["usage"]
    assert usage["prompt_tokens"] == before + len("\n\nKeep the list.")
    assert usage["prompt_tokens_details"]["cached_tokens"] > before - 64


def test_tool_choice_none_keeps_the_tools_in_the_prompt(chat):
    assert prompt_tokens(chat, tools=OPENAI_TOOLS, tool_choice="none") == prompt_tokens(
        chat, tools=OPENAI_TOOLS
    )
    assert count_tokens(chat, tools=ANTHROPIC_TOOLS, tool_choice={"type": "none"}) == count_tokens(
        chat, tools=ANTHROPIC_TOOLS
    )


def test_a_deferred_tool_is_left_out_until_it_is_referred_to(chat):
    other = {"name": "other", "input_schema": {"type": "object"}}
    deferred = [*ANTHROPIC_TOOLS, other | {"defer_loading": True}]
    assert count_tokens(chat, tools=deferred) == count_tokens(chat, tools=ANTHROPIC_TOOLS)
    messages = with_result([{"type": "tool_reference", "tool_name": "other"}])
    assert count_tokens(chat, messages=messages, tools=deferred) == count_tokens(
        chat, messages=messages, tools=[*ANTHROPIC_TOOLS, other]
    )


@pytest.mark.parametrize("asked, taken", [("high", "xhigh"), ("max", "xhigh"), ("minimal", "low")])
def test_an_effort_that_the_template_lacks_becomes_the_nearest(chat, asked, taken):
    expected = prompt_tokens(chat, reasoning_effort=taken)
    assert prompt_tokens(chat, reasoning_effort=asked) == expected
    config = {"output_config": {"effort": asked}}
    assert count_tokens(chat, thinking={"type": "adaptive"}, **config) == expected
    assert count_tokens(chat, messages=[*HELLO, {"role": "system"} | config]) == expected


@pytest.mark.parametrize(
    "switch",
    [
        {"thinking": {"type": "disabled"}},
        {"thinking": False},
        {"think": False},
        {"enable_thinking": False},
        {"reasoning": {"effort": "none"}},
        {"reasoning": {"enabled": False}},
        {"reasoning": "off"},
        {"thinking_budget": 0},
        {"disable_reasoning": True},
        {"chat_template_kwargs": {"reasoning_effort": "none"}},
        {"chat_template_kwargs": {"thinking_budget": 0}},
        {"chat_template_kwargs": {"thinking": False}},
    ],
)
def test_the_spellings_of_no_thinking(chat, switch):
    expected = len("[user]Hello[assistant]<think></think>")
    assert prompt_tokens(chat, **switch) == count_tokens(chat, **switch) == expected


def test_a_last_message_is_continued_on_request(chat):
    messages = [*HELLO, say("assistant", "One, two,")]
    size = prompt_tokens(
        chat, messages=messages, continue_final_message=True, add_generation_prompt=False
    )
    assert size == len("[user]Hello[assistant]One, two,")
    messages[1] = say("assistant", "", reasoning_content="Let me", prefix=True)
    assert prompt_tokens(chat, messages=messages) == len("[user]Hello[assistant]<think>Let me")


@pytest.mark.parametrize(
    "limits, count", [({"n_predict": 3}, 3), ({"max_tokens": -1, "n_predict": 2}, 2)]
)
def test_other_names_for_the_length(chat, limits, count):
    assert chat.complete(messages=cue("qwen3.5"), **limits)["usage"]["completion_tokens"] == count


@pytest.mark.parametrize("name", ["max_tokens", "n_predict"])
def test_minus_one_means_the_rest_of_the_context(chat, name):
    assert chat.choice(prompt="[[qwen3.5]]", **{name: -1})["finish_reason"] == "stop"


def test_penalties_and_biases_under_their_other_spellings(server):
    def tokens(**options):
        options |= {"prompt": [1, 2, 3], "temperature": 0, "return_token_ids": True}
        return server.choice(**options)["token_ids"]

    assert tokens(repeat_penalty=0.1) == tokens(repetition_penalty=0.1) != tokens()
    assert tokens(logit_bias={"7": 100}) == [7] * 16
    assert tokens()[0] not in tokens(logit_bias=[[tokens()[0], False]])
    assert tokens(top_n_sigma=-1, samplers=[], lora=[], verbosity="medium") == tokens()
