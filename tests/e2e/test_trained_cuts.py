"""Cuts of trained models on the GPU, against the CPU back end."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from harness import CPU, ROOT, Server
from scoring import (
    F16_CACHE,
    assert_replies_follow,
    assert_replies_score_alike,
    decode,
    decode_in_one_request,
    score,
)
from trained_cuts import CUTS, VOCABULARY, write_cut

SIZES = ["--context", 2048, "--parallel", 16, "--speculate", "off"]
# A cut would otherwise repeat one token, with a probability so near 1 that no error shows.
VARIED = {"temperature": 2, "frequency_penalty": 2, "seed": 1}
pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module", params=CUTS)
def cut(request, tmp_path_factory):
    name = request.param
    given = os.environ.get("YOKE_CUTS")
    model = Path(given) / name if given else write_cut(CUTS[name], tmp_path_factory.mktemp(name))
    files = (ROOT / f"tests/data/transformers/{each}.json" for each in CUTS)
    cases = [case for file in files for case in json.loads(file.read_bytes())["cases"]]
    text = "".join(case["rendered"] + case["greedy_text"] for case in cases)
    text = text.encode("ascii", "ignore").decode()  # So that each token has a name of its own.
    with Server(model, "--devices", "0", *SIZES) as gpu, Server(model, *CPU, *SIZES) as cpu:
        names = score(cpu, list(range(VOCABULARY)))["tokens"]
        yield SimpleNamespace(
            gpu=gpu,
            cpu=cpu,
            # The massive activations are those of the first token, which is Granite's BOS.
            tokens=[0, *map(names.index, score(cpu, text)["tokens"])],
            agree=assert_replies_follow if CUTS[name].experts else assert_replies_score_alike,
        )


def test_prompts(cut):
    """The lengths take the matrix-vector kernels, and both GEMMs."""
    prompts = [cut.tokens[:1]] * 5
    rests = [cut.tokens[-length:] for length in (3, 15, 60, 200, 400)]
    assert len(rests[-1]) == 400
    scores = [score(cut.gpu, cut.tokens[:1] + rest)["token_logprobs"][1:] for rest in rests]
    cut.agree(cut.cpu, prompts, list(zip(rests, scores, strict=True)), F16_CACHE)


def test_decoding(cut):
    prompts = [cut.tokens[:1], cut.tokens[:300]]
    replies = [decode(cut.gpu, each, 150, **VARIED) for each in prompts]
    cut.agree(cut.cpu, prompts, replies, F16_CACHE)


@pytest.mark.parametrize("rows", [3, 16])
def test_batches(cut, rows):
    prompts = [cut.tokens[:1] + cut.tokens[20 * row + 1 : 23 * row + 2] for row in range(rows)]
    replies = decode_in_one_request(cut.gpu, prompts, 70, **VARIED)
    cut.agree(cut.cpu, prompts, replies, F16_CACHE)
