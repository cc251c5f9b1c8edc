"""Cuts of trained models on the GPU, against the CPU back end."""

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
pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module", params=CUTS)
def cut(request, tmp_path_factory):
    name = request.param
    given = os.environ.get("YOKE_CUTS")
    model = Path(given) / name if given else write_cut(CUTS[name], tmp_path_factory.mktemp(name))
    text = (ROOT / "docs/architecture.md").read_text().encode("ascii", "ignore").decode()[:1400]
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
    rests = [cut.tokens[length : 2 * length] for length in (3, 15, 60, 200, 400)]
    scores = [score(cut.gpu, cut.tokens[:1] + rest)["token_logprobs"][1:] for rest in rests]
    cut.agree(cut.cpu, prompts, list(zip(rests, scores, strict=True)), F16_CACHE)


@pytest.mark.parametrize("temperature", [0, 1])
def test_decoding(cut, temperature):
    prompts = [cut.tokens[:1], cut.tokens[:300]]
    replies = [decode(cut.gpu, each, 150, temperature=temperature, seed=1) for each in prompts]
    cut.agree(cut.cpu, prompts, replies, F16_CACHE)


@pytest.mark.parametrize("rows", [3, 16])
def test_batches(cut, rows):
    prompts = [cut.tokens[:1] + cut.tokens[20 * row + 1 : 23 * row + 2] for row in range(rows)]
    replies = decode_in_one_request(cut.gpu, prompts, 70, temperature=1, seed=2)
    cut.agree(cut.cpu, prompts, replies, F16_CACHE)
