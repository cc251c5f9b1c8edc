"""The ways by which two GPU ranks exchange, through the real workers, which share one card."""

import json
import signal

import pytest
from harness import REFERENCE, Server, environment
from scoring import REFERENCE_LIMITS, assert_close, decode, score
from test_recovery import await_health, strike

pytestmark = pytest.mark.gpu

MODEL = REFERENCE / "qwen3moe.gguf"
TWO = ["--devices", "0,0", "--split", "tensor", "--parallel", 1]


def test_every_route_gives_the_same_bits():
    """Timings choose the route, so it must not show in the results."""
    prompt = json.loads(MODEL.with_suffix(".json").read_text())["tokens"]

    def reply(*options, **variables):
        with Server(MODEL, *TWO, *options, env=environment(**variables)) as server:
            assert "direct all-reduce" not in server.log
            return decode(server, prompt, 8)

    through_ram = reply(NCCL_P2P_DISABLE="1")
    assert reply() == through_ram
    assert reply("--exchange", "nccl") == through_ram


def test_a_long_prompt_in_packed_halves_scores_as_on_one_rank():
    """The model is dense, so no routing can flip. At its width, packing takes 2,049 rows."""
    dense = REFERENCE / "llama.gguf"
    prompt = [i * 37 % 499 for i in range(4300)]
    sizes = ["--context", 4352]
    with Server(dense, "--devices", "0", *sizes) as one, Server(dense, *TWO, *sizes) as two:
        assert two.status()["plan"]["step_rows"] >= len(prompt)
        expected, actual = (score(server, prompt)["token_logprobs"][1:] for server in (one, two))
    assert_close(actual, expected, REFERENCE_LIMITS[dense.stem])


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_rank_that_waits_for_a_lost_one_is_replaced(number):
    with Server(MODEL, *TWO, "--worker-timeout", 2) as server:
        body = {"prompt": [1, 2], "max_tokens": 40, "ignore_eos": True, "stream": True}
        lines = server.post(body, stream=True).iter_lines(None)
        next(lines)
        strike(server, number, 1)
        await_health(server)
        assert b"data: [DONE]" in list(lines)
