"""What `serve` sets for the requests that do not say."""

import json

import pytest
from harness import CPU, FREE_PORTS, HELLO, TINY, Server, refusal

SAMPLING = {"temperature": 1.5, "top_k": 40, "top_p": 0.9, "min_p": 0.01}
PENALTIES = {"repetition_penalty": 1.5, "presence_penalty": 1, "frequency_penalty": 0.5}
NEUTRAL = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}
NEUTRAL |= {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
TEMPLATE = "{{ mood }} {{ enable_thinking }} {{ reasoning_effort }}"


def test_sampling(server):
    def reply(of, **settings):
        return of.choice(prompt="Hi", max_tokens=40, ignore_eos=True, seed=1, **settings)["text"]

    settings = SAMPLING | PENALTIES
    options = [f"--{key.replace('_', '-')}={value}" for key, value in settings.items()]
    with Server(TINY, *CPU, "--ranks", 1, *options) as tuned:
        assert reply(tuned) == reply(server, **settings) != reply(server, **NEUTRAL)
        assert reply(tuned, **NEUTRAL) == reply(server, **NEUTRAL)
        assert reply(tuned, temperature=0) == reply(server, **settings | {"temperature": 0})


def test_the_option_wins_over_the_model_file(reciter):
    with Server(reciter, *CPU, "--temperature", 1000) as server:
        assert "21 °C" not in server.choice(prompt="[[answer]]", seed=1)["text"]
        assert "21 °C" in server.choice(prompt="[[answer]]", temperature=0)["text"]


def test_template_variables(tmp_path):
    (tmp_path / "template").write_text(TEMPLATE)
    defaults = json.dumps({"mood": "calm", "reasoning_effort": "none"})
    (tmp_path / "conf").write_text(f"chat-template-kwargs = {defaults}\n")
    options = ["--chat-template", tmp_path / "template", "--config", tmp_path / "conf"]
    with Server(TINY, *CPU, *options) as server:
        for body, prompt in [
            ({}, "calm False none"),
            ({"chat_template_kwargs": {"mood": "wild"}}, "wild False none"),
            ({"chat_template_kwargs": {"thinking": True}}, "calm True "),
            ({"reasoning_effort": "high"}, "calm True high"),
        ]:
            reply = server.request("POST", "/apply-template", json={"messages": HELLO} | body)
            assert reply.json() == {"prompt": prompt}
        count = server.request("POST", "/v1/messages/count_tokens", json={"messages": HELLO})
        usage = server.complete(messages=HELLO, max_tokens=1)["usage"]
        assert count.json()["input_tokens"] == usage["prompt_tokens"]


@pytest.mark.parametrize(
    "option", ["--top-p=2", "--presence-penalty=3", "--chat-template-kwargs=["]
)
def test_a_wrong_value_stops_the_start(option):
    assert option.partition("=")[0] in refusal("serve", TINY, *FREE_PORTS, option, statuses=[2])
