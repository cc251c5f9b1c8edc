"""lm-eval's local-completions against its Transformers back end. tests/evaluate.sh runs this."""

import json
import os

import pytest
from harness import CPU, Server
from scoring import F16_CACHE, assert_close

lm_eval = pytest.importorskip("lm_eval", reason="tests/evaluate.sh installs lm-eval")

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [  # The first choice is right.
    ("What is the capital of France?", ["Paris", "Rome", "Zürich"]),
    ("What do bees make?", ["Honey", "Milk", "Steel beams"]),
    ("How many legs has a spider?", ["8", "6", "100"]),
    ("Which planet is closest to the Sun?", ["Mercury", "Earth", "Neptune"]),
    ("What is 17 + 26?", ["43", "33", "42"]),
    ("Which gas do plants take in?", ["Carbon dioxide", "Oxygen", "Helium"]),
    ("What does 你好 mean?", ["Hello", "Goodbye", "Thank you 🙂"]),
    ("What is frozen water called?", ["Ice", "Steam", "Snow"]),
]


def evaluate(folder, model, **arguments):
    """The accuracy, each choice's log-likelihood and whether it is greedy, and free answers."""
    data = folder / "questions.json"
    data.write_text(json.dumps([{"question": q, "choices": c} for q, c in QUESTIONS]))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(folder)},
        "test_split": "test",
        "doc_to_text": "Question: {{question}}\nAnswer:",
    }
    choose = {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0}
    answer = {"output_type": "generate_until", "doc_to_target": "{{choices[0]}}"}
    answer["generation_kwargs"] = {"until": ["\n"], "max_gen_toks": 8, "do_sample": False}
    tasks = [common | choose | {"task": "choose"}, common | answer | {"task": "answer"}]
    results = lm_eval.simple_evaluate(model, arguments, tasks, bootstrap_iters=0)
    scores = [pair for sample in results["samples"]["choose"] for pair in sample["filtered_resps"]]
    answers = [sample["filtered_resps"] for sample in results["samples"]["answer"]]
    return results["results"]["choose"]["acc,none"], scores, answers


def test_lm_eval_agrees_with_transformers(tmp_path):
    with Server(MODEL, *CPU, "--context", 512, env=os.environ) as server:
        options = {"base_url": server.url + "/v1/completions", "tokenizer": MODEL, "batch_size": 4}
        accuracy, scores, answers = evaluate(tmp_path, "local-completions", **options)
    expected = evaluate(tmp_path, "hf", pretrained=MODEL, dtype="float32", device="cpu")
    print(f"accuracy {accuracy}, and {expected[0]} with Transformers")
    assert_close([score for score, _ in scores], [score for score, _ in expected[1]], F16_CACHE)
    assert [greedy for _, greedy in scores] == [greedy for _, greedy in expected[1]]
    assert (accuracy, answers) == (expected[0], expected[2])
