"""Writes what Transformers computes in float32 for small trained models.

Run it with `torch` and `transformers` installed. It writes one JSON file for each model beside
itself, with these fields for each of the `cases`:

messages         the chat
rendered         the chat template's output, with the generation prompt
prompt_ids       the tokens of that
prompt_logprobs  the log-probability of each of prompt_ids[1:]
greedy_ids       the greedy reply, with its end token if it has one
greedy_text      the reply without special tokens
finish_reason    "stop" after an end token, or "length" after `max_tokens`
logprobs         the log-probability of each of greedy_ids
margins          by how much each of them beat the second best
"""

import json
from pathlib import Path
from typing import Any

import torch
import transformers

MODELS = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "granite4": "ibm-granite/granite-4.0-350m",
}
MAX_TOKENS = 32

# Without a system message, Granite's template would write today's date.
SYSTEM = {"role": "system", "content": "You are a helpful assistant."}
CHATS = [
    [SYSTEM, {"role": "user", "content": "What is the capital of France?"}],
    [SYSTEM, {"role": "user", "content": "Write a Python function that adds two numbers."}],
    [
        SYSTEM,
        {"role": "user", "content": "My name is Zoë, and I am 34. 你好 🙂"},
        {"role": "assistant", "content": "Hello, Zoë!\n\nHow can I help?"},
        {"role": "user", "content": "Tell me in one sentence why the sky is blue."},
    ],
]


def rounded(values: Any) -> list[float]:
    return [round(value, 4) for value in values.tolist()]


def run_case(model: Any, tokenizer: Any, messages: list[dict[str, str]]) -> dict[str, Any]:
    rendered = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    prompt = tokenizer(rendered, add_special_tokens=False).input_ids
    ids = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=MAX_TOKENS)
    reply = ids[0, len(prompt) :].tolist()
    logprobs = model(ids).logits[0, :-1].log_softmax(-1)
    chosen = logprobs.gather(1, ids[0, 1:, None])[:, 0]
    best = logprobs[len(prompt) - 1 :].topk(2).values
    return {
        "messages": messages,
        "rendered": rendered,
        "prompt_ids": prompt,
        "prompt_logprobs": rounded(chosen[: len(prompt) - 1]),
        "greedy_ids": reply,
        "greedy_text": tokenizer.decode(reply, skip_special_tokens=True),
        "finish_reason": "stop" if reply[-1] == tokenizer.eos_token_id else "length",
        "logprobs": rounded(chosen[len(prompt) - 1 :]),
        "margins": rounded(best[:, 0] - best[:, 1]),
    }


def main() -> None:
    torch.set_grad_enabled(False)
    for name, repository in MODELS.items():
        # AutoTokenizer may put a class's own splitting rules in place of tokenizer.json's.
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(repository)
        model = transformers.AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32)
        expected = {
            "model": repository,
            "transformers": transformers.__version__,
            "max_tokens": MAX_TOKENS,
            "cases": [run_case(model, tokenizer, messages) for messages in CHATS],
        }
        text = json.dumps(expected, ensure_ascii=False) + "\n"
        Path(__file__).with_name(f"{name}.json").write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
