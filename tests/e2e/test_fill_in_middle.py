"""`suffix`, for a model with fill-in-the-middle tokens."""

import pytest
from harness import CPU, HELLO, Server
from reciter import write_reciter

SENTINELS = "<|fim_prefix|><|fim_suffix|><|fim_middle|>"


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    path = tmp_path_factory.mktemp("coder") / "coder.gguf"
    write_reciter(path, {"sum": SENTINELS + "a + b<|file_sep|>the next file"})
    with Server(path, *CPU) as server:
        yield server


def test_the_middle_ends_where_the_next_file_would_begin(coder):
    choice = coder.choice(prompt="[[sum]] return ", suffix="\n}", echo=True)
    assert choice["text"] == "<|fim_prefix|>[[sum]] return <|fim_suffix|>\n}<|fim_middle|>a + b"
    assert choice["finish_reason"] == "stop"
    assert coder.choice(prompt="[[sum]]", suffix="")["text"] == "a + bthe next file"


def test_a_file_that_spells_a_sentinel_stays_text(coder):
    usage = coder.complete(prompt="", suffix=SENTINELS, max_tokens=1)["usage"]
    assert usage["prompt_tokens"] == 3 + len(SENTINELS)


@pytest.mark.parametrize("prompt", [{"prompt": [1]}, {"messages": HELLO}])
def test_only_text_takes_a_suffix(coder, prompt):
    reply = coder.post(prompt | {"suffix": "a"})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "suffix")
