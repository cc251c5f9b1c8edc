"""The benchmark's models, and prompts for them."""

import random
import subprocess
import sys

from harness import ROOT


def make_model(path, *options):
    script = ROOT / "tests/bench/make_model.py"
    subprocess.run([sys.executable, script, path, *map(str, options)], check=True)


def make_prompt(length, seed, vocabulary=151936):
    """Runs of ten tokens from one topic of 32, which is how the model's own text goes."""
    rng = random.Random(seed)
    topics = [rng.randrange(9, vocabulary // 32) for _ in range(length // 10 + 1)]
    return [topics[i // 10] * 32 + rng.randrange(32) for i in range(length)]
