"""Writes a model whose weights make it recite, so that tests can choose what the real server reads.

Each script is cut at random into tokens of its own, and the head maps each of them to the next.
Attention averages over the prompt, and so finds the cue, as in `[[name]]`, that starts a script.
"""

import itertools
import random
import re

import numpy as np
from gguf_writer import F32, Tensor, write_gguf

HEAD_WIDTH = 64
PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
SPELLING = {byte: chr(byte) for byte in PRINTABLE}
SPELLING |= {byte: chr(256 + i) for i, byte in enumerate(sorted(set(range(256)) - set(PRINTABLE)))}
END = 256
NORMAL, CONTROL, ADDED = 1, 3, 4


def cut(script, rng):
    """The tokens split tags and characters, but for control tokens such as <|pad|>."""
    for index, part in enumerate(re.split(r"(<\|\w+\|>)", script)):
        if index % 2 == 1:
            yield part, CONTROL
            continue
        rest = part.encode()
        while rest:
            size = rng.randint(1, 9)
            yield "".join(SPELLING[byte] for byte in rest[:size]), NORMAL
            rest = rest[size:]


def make_weights(cues, chains, vocabulary):
    """The state has a place for each token from END on, then one for each cue that was seen."""
    seen = vocabulary - END
    hidden = -(-(seen + len(cues)) // 32) * 32
    embedding, head = np.zeros((2, vocabulary, hidden))
    embedding[np.arange(vocabulary), np.maximum(np.arange(vocabulary) - END, 0)] = 1
    value, output = np.zeros((HEAD_WIDTH, hidden)), np.zeros((hidden, HEAD_WIDTH))
    for i, (cue, chain) in enumerate(zip(cues, chains, strict=True)):
        value[i, cue - END] = 1
        output[seen + i, i] = 2.0 ** (i - len(cues)) / hidden
        head[chain[0], seen + i] = 1
        for token, following in itertools.pairwise([*chain, END]):
            head[following, token - END] = 1
    return {
        "token_embd": embedding,
        "output": head,
        "blk.0.attn_v": value,
        "blk.0.attn_output": output,
        "blk.0.ffn_down": 0 * output,
        **{f"blk.0.{name}": 0 * value for name in ("attn_q", "attn_k", "ffn_gate", "ffn_up")},
        **dict.fromkeys(("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), np.ones(hidden)),
    }


def as_tensor(name, values):
    return Tensor(f"{name}.weight", values.shape[::-1], F32, lambda: [values.astype("<f4")])


def write_reciter(path, scripts):
    """Where a prompt has several cues, the later script wins."""
    rng = random.Random(0)
    tokens = [(SPELLING[byte], NORMAL) for byte in range(256)] + [("<|end|>", CONTROL)]
    cues, chains = [], []
    for name, script in scripts.items():
        cues.append(len(tokens))
        tokens += [(f"[[{name}]]", ADDED), *cut(script, rng)]
        chains.append(range(cues[-1] + 1, len(tokens)))
    weights = make_weights(cues, chains, len(tokens))
    keys = {
        "general.architecture": "llama",
        "general.sampling.temp": 0.0,  # Without this default it would babble.
        "llama.block_count": 1,
        "llama.context_length": 8192,
        "llama.embedding_length": len(weights["output_norm"]),
        "llama.feed_forward_length": HEAD_WIDTH,
        "llama.attention.head_count": 1,
        "llama.attention.key_length": HEAD_WIDTH,
        "llama.attention.layer_norm_rms_epsilon": 1e-6,
        "llama.rope.freq_base": 1e4,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.tokens": [spelling for spelling, _ in tokens],
        "tokenizer.ggml.token_type": [kind for _, kind in tokens],
        "tokenizer.ggml.merges": ["Ġ w"],
        "tokenizer.ggml.eos_token_id": END,
    }
    write_gguf(path, keys, list(itertools.starmap(as_tensor, weights.items())))
