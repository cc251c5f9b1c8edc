"""seeds.py FOLDER writes each target's seeds to FOLDER/NAME/, and words to FOLDER/NAME.dict."""

import json
import re
import struct
import sys
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "tests/data"
TEXT = "Don't  stop: 1234 naïve 你好\n\n<|end|> e\u0301 <t>".encode() + b"\xff"


def dump(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode()


def gguf() -> list[bytes]:
    def string(text: bytes) -> bytes:
        return struct.pack("<Q", len(text)) + text

    small = b"GGUF" + struct.pack("<IQQ", 3, 1, 2)
    small += string(b"general.alignment") + struct.pack("<II", 4, 32)
    small += string(b"list") + struct.pack("<IIQ", 9, 8, 1) + string(b"word")
    small += string(b"weight") + struct.pack("<IQQIQ", 2, 32, 2, 8, 0) + bytes(128)
    models = [(DATA / f"reference/{name}.gguf").read_bytes() for name in ("llama", "qwen3moe")]
    return [small, *(model[: model.rindex(b".weight") + 64] for model in models)]


def safetensors() -> list[bytes]:
    header = dump(
        {
            "__metadata__": {"format": "pt"},
            "a": {"dtype": "BF16", "shape": [2, 3], "data_offsets": [0, 12]},
            "b": {"dtype": "F32", "shape": [1], "data_offsets": [12, 16]},
        }
    )
    index = dump({"weight_map": {"a": "model-00001-of-00002.safetensors"}})
    return [struct.pack("<Q", len(header)) + header + bytes(16), index]


def template() -> list[bytes]:
    lines = (DATA / "templates/snippets.txt").read_text().split("\n")
    snippets = [line.replace("⏎", "\n").encode() for line in lines if line and line[0] != "#"]
    return snippets + [path.read_bytes() for path in sorted(DATA.glob("templates/*.jinja"))]


def tokenizer() -> list[bytes]:
    spelt = [*range(33, 127), *range(161, 173), *range(174, 256 + 68)]
    merges = ["o n", "D on", "Ġ s", "1 2"]
    tokens = [*map(chr, spelt), *(merge.replace(" ", "") for merge in merges)]
    split = {"type": "Split", "pattern": {"Regex": r" ?\p{L}+|\p{N}|\s+"}, "behavior": "Isolated"}
    level = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
    digits = {"type": "Digits", "individual_digits": True}
    return [
        dump(
            {
                "added_tokens": [
                    {"id": 300, "content": "<|end|>", "special": True},
                    {"id": 301, "content": "<t>", "special": False},
                ],
                "normalizer": {"type": "NFC"},
                "pre_tokenizer": {"type": "Sequence", "pretokenizers": [first, level]},
                "decoder": level,
                "model": {
                    "type": "BPE",
                    "vocab": {token: number for number, token in enumerate(vocabulary)},
                    "merges": merges,
                },
            }
        )
        + b"\0"
        + TEXT
        for first in (split, digits)
        for vocabulary in (tokens, sorted(set("onDsĠ12")) + tokens[-len(merges) :])
    ]


def tool_call() -> list[bytes]:
    sys.path.insert(0, str(ROOT / "tests/e2e"))
    from families import SCRIPTS

    replies = [script.encode() for script in SCRIPTS.values()]
    return [bytes([syntax, 8 * syntax]) + reply for syntax in range(4) for reply in replies]


def schema() -> list[bytes]:
    source = (ROOT / "tests/coordinator/grammar/schema_test.cc").read_bytes()
    wishes = b'\0{"a": null, "b": [1, -2.5e3, "x\\u00e9"]}'
    return [text + wishes for text in re.findall(rb'R"\((\{.*?\})\)"', source)]


def topology() -> list[bytes]:
    matrix = (
        b"\tGPU0\tGPU1\tNIC0\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID\n"
        b"GPU0\t X \tNV4\tSYS\t0-7,16-23\t0\tN/A\nGPU1\tNV4\t X \tPHB\t8-15\t1\tN/A\n"
        b"NIC0\tSYS\tPHB\t X \n"
    )
    gpus = [{"index": i, "total_bytes": 1 << 33, "free_bytes": 1 << 32} for i in (0, 1)]
    machine = {
        "gpus": gpus,
        "links": [{"first": 0, "second": 1, "path": "PCIE_PATH_PHB", "nvlinks": 2}],
        "nodes": [{"id": 0, "cpus": [0, 1], "free_bytes": 1 << 34, "distances": {"0": 10}}],
    }
    sets = 'cpuset="0x1" complete_cpuset="0x1" nodeset="0x1" complete_nodeset="0x1"'
    xml = (
        f'<topology version="2.0">\n<object type="Machine" os_index="0" {sets}'
        ' allowed_cpuset="0x1" allowed_nodeset="0x1">\n'
        f'<object type="NUMANode" os_index="0" {sets} local_memory="1073741824"/>\n'
        f'<object type="PU" os_index="0" {sets}/>\n</object>\n</topology>'
    )
    return [matrix, dump({"version": 1, "topology": machine}), xml.encode()]


def image() -> list[bytes]:
    return [path.read_bytes() for path in sorted(DATA.glob("images/*.[jp][np]g"))]


# Each target's seeds, and the sources whose short string literals are its words.
TARGETS: dict[Callable[[], list[bytes]], list[str]] = {
    gguf: ["common/files/gguf.cc", "coordinator/text/gguf_text.cc"],
    safetensors: ["common/files/safetensors.cc"],
    template: ["coordinator/text/jinja/*.cc"],
    tokenizer: ["coordinator/text/hugging_face_text.cc"],
    tool_call: ["coordinator/chat/*_calls.cc", "coordinator/chat/dialects/*.cc"],
    schema: ["coordinator/grammar/*.cc"],
    topology: ["coordinator/topology/smi_*.cc"],
    image: ["coordinator/images/header.cc", "coordinator/images/exif.cc"],
}


def main() -> None:
    for make_seeds, patterns in TARGETS.items():
        folder = Path(sys.argv[1], make_seeds.__name__)
        folder.mkdir(parents=True, exist_ok=True)
        for number, seed in enumerate(make_seeds()):
            (folder / f"seed-{number}").write_bytes(seed)
        sources = [path.read_bytes() for pattern in patterns for path in ROOT.glob(pattern)]
        words = set(re.findall(rb'(?<!include )"([^"\\\s]{2,40})"', b"".join(sources)))
        lines = ['"' + "".join(f"\\x{byte:02x}" for byte in word) + '"\n' for word in sorted(words)]
        folder.with_suffix(".dict").write_text("".join(lines))


if __name__ == "__main__":
    main()
