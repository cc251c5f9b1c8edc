"""The tokenizer, against the Tokenizers package and published cases."""

import itertools
import json
import os
import random
import re
import statistics
import string
import unicodedata
from pathlib import Path

import pytest
from gguf import GGUFReader
from gguf_writer import write_gguf
from huggingface_hub import hf_hub_download
from synthetic_weights import tokenizer
from tokenizers import Tokenizer

FRAGMENTS = [
    *("Hello", " world", "don't", "I'LL", "we've", "'\u017f", "naïve", "Straße", "привет"),
    *(
        "你好",
        "カタカナ",
        "한국어",
        "مرحبا",
        "नमस्ते",
        "ไทย",
        "👩\u200d🚀",
        "🇫🇷",
        "\ufffd",
        "\0",
        "\x04",
    ),
    *("1", "2024", "3.14159", "½", "²", "٣", "Ⅷ", "x += f(y);", "https://a.b/c?d=e", "...", "'"),
    *(" ", "  ", "\t", "\n", "\r\n", " \n ", "\xa0", "\x85", "\x1c", "\u180e", "\u2028", "\u3000"),
    *("e\u0301", "\u0323", "\u0307", "\u212b", "\u1100\u1161", "\u11a7", "\u11a8", "\u0958"),
    *("<|im_start|>", "<|im_end|>", "<|im_", "<|end_of_text|>", "<|tool_call|>", "<t>", "<t>>"),
]
GPT4_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
O200K_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
DEEPSEEK_PATTERNS = [
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    f"[{re.escape(string.punctuation)}][A-Za-z]+"
    r"|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
]
BYTE_LEVEL = {"type": "ByteLevel"} | dict.fromkeys(
    ["add_prefix_space", "trim_offsets", "use_regex"], False
)


def corpus():
    rng = random.Random(0)
    # Characters of an old Unicode version, on which all libraries agree.
    old = [c for c in map(chr, range(0x20000)) if unicodedata.ucd_3_2_0.category(c) not in "CnCs"]

    def fragment():
        kind = rng.random()
        if kind < 0.2:
            return rng.choice(old)
        if kind < 0.21:
            return "".join(rng.choices("etaoinshr", k=600))
        return rng.choice(FRAGMENTS) * (rng.randint(2, 300) if kind < 0.24 else 1)

    texts = ["".join(fragment() for _ in range(rng.randint(0, 24))) for _ in range(3000)]
    # Pieces of several windows. SmolLM2 has no token for the last unit's byte.
    texts += [unit * 70_001 for unit in ("a", " ", "=", "ab", "你", "=\x04", "\x04")]
    # More distinct words than the encoder remembers, and most of them several times.
    words = ["".join(rng.choices("etaoinshr", k=6)) for _ in range(50_000)]
    texts.append(" ".join(rng.choices(words, k=100_000)))
    return [*texts, "".join(rng.choices("etaoinshr", k=200_000))]


def assert_matches_tokenizers(probe, folder, model=None):
    reference = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    texts = corpus()
    for text, answer in zip(
        texts, probe([{"text": t} for t in texts], model or folder), strict=True
    ):
        ids = list(map(int, reference.encode(text).ids))
        assert answer.get("ids") == ids, ascii(text)
        assert answer["decoded"] == reference.decode(ids), ascii(text)


def assert_fast(probe, model):
    rng = random.Random(0)
    units = ["a", "A", " ", "\n", "1", "=", "<", "你", "\u0301\u0323", " \n", "The cat sat. "]
    texts = [unit * (2**20 // len(unit.encode())) for unit in units]
    texts.append("".join(rng.choices("etaoinshr", k=2**20)))
    answers = probe([{"text": text, "timed": True} for text in texts], model)
    for text, answer in zip(texts, answers, strict=True):
        assert answer["seconds"] < 0.5, ascii(text[:8])


@pytest.fixture
def variant(tmp_path):
    """Writes SmolLM2's tokenizer with some of its stages changed."""
    with open(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")) as file:
        base = json.load(file)

    def write(model=None, added=(), **stages):
        changed = base | stages | {"model": base["model"] | (model or {})}
        for number, token in enumerate(added, len(base["model"]["vocab"])):
            changed["added_tokens"].append(base["added_tokens"][0] | token | {"id": number})
        (tmp_path / "tokenizer.json").write_text(json.dumps(changed))
        return tmp_path

    return write


def test_published_models(probe, published_folder):
    assert_matches_tokenizers(probe, published_folder)
    assert_fast(probe, published_folder)


@pytest.mark.skipif("YOKE_TIMINGS" not in os.environ, reason="tests/soak.sh runs it")
@pytest.mark.parametrize("unit", ["a", " ", "The cat sat. "])
def test_time_is_linear(probe, published_folder, unit):
    short, long = ({"text": unit * (size // len(unit)), "timed": True} for size in (10**6, 10**7))
    seconds = [answer["seconds"] for answer in probe([short, long] * 5, published_folder)]
    ratio = statistics.median(b / a for a, b in zip(seconds[::2], seconds[1::2], strict=True))
    print(f"{ratio:.1f} times {min(seconds):.3f} s")
    assert ratio <= 12


def test_the_stages_of_qwen_and_llama(probe, variant):
    split = {"pattern": {"Regex": GPT4_PATTERN}, "behavior": "Isolated", "invert": False}
    text = {"Sequence": {"id": "A", "type_id": 0}}
    bos = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<|im_start|>", "type_id": 0}}, text],
        "pair": [text, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {
            "<|im_start|>": {"id": "<|im_start|>", "ids": [1], "tokens": ["<|im_start|>"]}
        },
    }
    folder = variant(
        model={"ignore_merges": True},
        normalizer={"type": "NFC"},
        pre_tokenizer={
            "type": "Sequence",
            "pretokenizers": [split | {"type": "Split"}, BYTE_LEVEL],
        },
        post_processor={"type": "Sequence", "processors": [BYTE_LEVEL, bos]},
        added=[
            {"content": "<t>", "special": False, "lstrip": True},
            {"content": "<t>>", "rstrip": True},
        ],
    )
    assert_matches_tokenizers(probe, folder)
    assert_fast(probe, folder)


def test_a_split_that_removes_what_lies_between_matches(probe, variant):
    def folder(pattern):
        split = {"pattern": {"Regex": pattern}, "behavior": "Removed", "invert": True}
        stages = [{"type": "Split"} | split, BYTE_LEVEL]
        return variant(pre_tokenizer={"type": "Sequence", "pretokenizers": stages})

    assert_matches_tokenizers(probe, folder(GPT4_PATTERN))
    assert '"Removed"' in probe([{"text": "a"}], folder(r"\w+"))[0]["error"]


@pytest.mark.parametrize(("nfc", "spelt"), [(True, "\xe9"), (False, "e\u0301")])
def test_a_gguf_file_says_whether_text_is_composed(probe, tmp_path, nfc, spelt):
    metadata = tokenizer(260, "qwen2") | {"tokenizer.ggml.normalizer.nfc": nfc}
    write_gguf(tmp_path / "vocabulary.gguf", metadata, [])
    assert probe([{"text": "e\u0301"}], tmp_path / "vocabulary.gguf")[0]["decoded"] == spelt


@pytest.mark.parametrize(
    "name, patterns",
    [("joyai-llm", DEEPSEEK_PATTERNS), ("glm4", [GPT4_PATTERN]), ("gpt-4o", [O200K_PATTERN])],
)
def test_the_splitting_rules_of_a_gguf_file(probe, tmp_path, name, patterns):
    """Every pair of bytes is a token here, so a wrong cut changes the ids around it."""
    letters = tokenizer(260, "")["tokenizer.ggml.tokens"][:256]
    pairs = list(itertools.product(letters[:-1], repeat=2))  # The library takes under 65,536.
    random.Random(0).shuffle(pairs)
    tokens = letters + ["".join(pair) for pair in pairs]
    metadata = {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": name,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [1] * len(tokens),
        "tokenizer.ggml.merges": [" ".join(pair) for pair in pairs],
    }
    write_gguf(tmp_path / "vocabulary.gguf", metadata, [])
    split = {"type": "Split", "behavior": "Isolated", "invert": False}
    stages = [split | {"pattern": {"Regex": pattern}} for pattern in patterns]
    model = {"type": "BPE", "vocab": {t: i for i, t in enumerate(tokens)}, "merges": pairs}
    published = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*stages, BYTE_LEVEL]},
        "decoder": BYTE_LEVEL,
        "model": model,
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(published))
    assert_matches_tokenizers(probe, tmp_path, tmp_path / "vocabulary.gguf")
    assert_fast(probe, tmp_path / "vocabulary.gguf")


def test_gemma_merges_characters_and_falls_back_to_bytes(probe, tmp_path):
    path = Path(__file__).parents[2] / "data/reference/gemma4.gguf"
    fields = GGUFReader(path).fields
    tokens, merges = (fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "merges"))
    tokens = [*tokens[: tokens.index("<bos>")], "é", "你", "好", "你好", "▁你好"]
    merges += ["你 好", "▁ 你好"]
    metadata = {
        "tokenizer.ggml.model": "gemma4",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [6] * 256 + [1] * (len(tokens) - 256),
        "tokenizer.ggml.merges": merges,
    }
    write_gguf(tmp_path / "vocabulary.gguf", metadata, [])
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    marks = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    published = {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": spaces,
        "decoder": {"type": "Sequence", "decoders": [marks, {"type": "ByteFallback"}]},
        "model": {
            "type": "BPE",
            "byte_fallback": True,
            "vocab": {token: i for i, token in enumerate(tokens)},
            "merges": [merge.split(" ") for merge in merges],
        },
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(published))
    assert_matches_tokenizers(probe, tmp_path, tmp_path / "vocabulary.gguf")
    answer = probe([{"text": "a"}], path)[0]
    assert (answer["ids"][0], answer["end_ids"]) == (492, [493, 498, 506])


def test_merges_that_depend_on_text_far_to_the_right(probe, variant):
    """No pair of neighbours recurs in the chain, and each outranks the one before."""
    letters = string.ascii_letters[:-1]
    chain = "".join(a + "".join(a + b for b in letters if b > a) for a in sorted(letters))
    pairs = list(itertools.pairwise(chain))[::-1]
    tokens = [*string.ascii_letters, *map("".join, pairs)]
    folder = variant(
        model={"vocab": {t: i for i, t in enumerate(tokens)}, "merges": pairs}, added_tokens=[]
    )
    reference = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    texts = [("Z" * gap + chain) * 40 for gap in range(1, 400, 21)]
    for text, answer in zip(texts, probe([{"text": t} for t in texts], folder), strict=True):
        assert answer["ids"] == list(map(int, reference.encode(text).ids))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": {"type": "Unigram"}}, "Unigram"),
        ({"model": {"byte_fallback": True}}, "SentencePiece"),
        ({"model": {"vocab": {"a": -1}}}, "token id -1"),
        ({"model": {"vocab": [["a"]]}}, "not an integer"),
        ({"model": {"merges": [7]}}, "no pair"),
        ({"model": {"dropout": 0.1}}, "dropout"),
        ({"decoder": {"type": "Strip"}}, "Strip"),
        ({"normalizer": {"type": "NFKC"}}, "NFKC"),
        ({"pre_tokenizer": {"type": "Metaspace"}}, "Metaspace"),
        ({"pre_tokenizer": None}, "ByteLevel"),
    ],
)
def test_what_cannot_be_read_is_named(probe, variant, change, message):
    error = probe([{"text": "a"}], variant(**change))[0]["error"]
    assert "tokenizer.json" in error
    assert message in error


def test_ends_come_from_both_configurations(probe, variant):
    folder = variant()
    (folder / "generation_config.json").write_text('{"eos_token_id": [5, 0]}')
    (folder / "tokenizer_config.json").write_text('{"eos_token": {"content": "<|im_end|>"}}')
    assert probe([{"text": ""}], folder)[0]["end_ids"] == [0, 2, 5]


def test_sampling_defaults(probe, variant):
    folder = variant()

    def defaults(**settings):
        (folder / "generation_config.json").write_text(json.dumps(settings))
        return probe([{"sampling": True}], folder)[0]

    assert defaults(temperature=0.6, top_k=20) == {"temperature": 0.6, "top_k": 20, "warnings": []}
    assert defaults(temperature=0.6, do_sample=False)["temperature"] == 0
    unusable = defaults(temperature="warm")
    assert unusable["temperature"] == 1 and "temperature is not a number" in unusable["warnings"][0]


def test_a_missing_or_broken_template_fails_only_chat(probe, variant):
    folder = variant()

    def chat():
        completion, answer = probe([{"text": "a"}, {"variables": {}}], folder)
        assert completion["decoded"] == "a"
        return answer

    assert "no chat template" in chat()["error"]
    config = {"chat_template": [{"name": "default", "template": "{% if"}], "bos_token": "<s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    assert "invalid at line 1" in chat()["error"]
    (folder / "chat_template.jinja").write_text("{{ bos_token }}")
    assert chat() == {"text": "<s>"}


@pytest.mark.parametrize(
    "name", ["qwen2", "qwen35", "llama-bpe", "gpt-2", "refact", "starcoder", "gemma-4"]
)
def test_public_vocabulary_cases(probe, public_cases, name):
    model = public_cases / f"ggml-vocab-{name}.gguf"
    texts = model.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = model.with_suffix(".gguf.out").read_text().splitlines()
    answers = probe([{"text": text, "bos": False} for text in texts[: len(lines)]], model)
    assert [a.get("ids", a) for a in answers] == [list(map(int, line.split())) for line in lines]
    assert_fast(probe, model)
