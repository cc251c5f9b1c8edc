"""One reference check for each family whose blocks other tests cover in depth."""

import json

import pytest
from harness import CPU, REFERENCE, Server
from scoring import EIGHT_BIT_ACTIVATIONS, F16_CACHE, assert_close, assert_decoding_matches, score

LIMITS = {
    "qwen35": F16_CACHE,
    "glm4moe": F16_CACHE,
    "gpt-oss": EIGHT_BIT_ACTIVATIONS,
    "gemma4": F16_CACHE,
    "glm5-next": F16_CACHE,
    "deepseek41": F16_CACHE,
}
SPLITS = {"qwen35": ["tensor", "layer"], "deepseek41": ["tensor", "layer", "expert"]}
DEVICES = {"cpu": [*CPU, "--ranks", 2], "nccl": ["--devices", "0,0"]}
CASES = [
    pytest.param(name, devices, split, marks=[pytest.mark.gpu] * (devices == "nccl"))
    for name in LIMITS
    for devices in DEVICES
    for split in SPLITS.get(name, ["tensor", "expert"])
]


@pytest.mark.parametrize(("name", "devices", "split"), CASES)
def test_two_ranks_match_the_reference(name, devices, split):
    expected = json.loads((REFERENCE / f"{name}.json").read_text())
    options = [*DEVICES[devices], "--split", split, "--context", 1024, "--parallel", 4]
    with Server(REFERENCE / f"{name}.gguf", *options) as server:
        assert "warning" not in server.log
        scores = score(server, expected["tokens"])["token_logprobs"][1:]
        assert_close(scores, expected["next_logprob"], LIMITS[name])
        assert_decoding_matches(server, expected, [range(60, 64), range(190, 191)], LIMITS[name])
