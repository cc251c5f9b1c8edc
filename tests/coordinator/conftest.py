"""Fixtures for the tests that compare Yoke's libraries with their Python counterparts."""

import json
import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="session")
def programs():
    return Path(os.environ.get("YOKE_BUILD", ROOT / "build")) / "tests/bin"


@pytest.fixture(scope="session")
def probe(programs):
    """Gives text_probe's answers to a list of requests."""

    def ask(requests, model=""):
        lines = "".join(json.dumps(request) + "\n" for request in requests).encode()
        output = subprocess.check_output([programs / "text_probe", model], input=lines)
        return [json.loads(line) for line in output.splitlines()]

    return ask


@pytest.fixture(scope="session")
def public_cases():
    """A folder of ggml-vocab-* files and templates/, as llama.cpp's models/ is."""
    if "YOKE_PUBLIC_CASES" not in os.environ:
        pytest.skip("YOKE_PUBLIC_CASES is not set")
    return Path(os.environ["YOKE_PUBLIC_CASES"])


@pytest.fixture(
    scope="session",
    params=["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"],
)
def published_folder(request):
    """A published model's text files, without its weights."""
    from huggingface_hub import hf_hub_download

    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        path = hf_hub_download(request.param, name)
    return Path(path).parent
