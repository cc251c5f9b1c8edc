"""write_cases.py LLAMA_CPP writes this folder's images, models and expected values.

LLAMA_CPP is a checkout of llama.cpp, whose converter writes the GGUF files. It needs torch,
torchvision, transformers and pillow.
"""

import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image, ImageOps
from tiny_models import CONFIGS, convert, make_model, make_tokenizer

HERE = Path(__file__).resolve().parent
TOKEN_PIXELS = 32 * 32
IMAGE_TOKENS = 96  # The tests' --image-tokens.
# The images of each case, and the texts around them.
# With these, most replies run for several tokens before a near tie.
SEEDS = {"qwen35moe": 5, "qwen4exp": 1}
CASES = {
    "shrunk": ["What is on ", "wide.png", " and why?"],
    "two": ["grey.png", "alpha.png", "Compare these two."],
    "rotated": ["Look: ", "rotated.jpg", ""],
    "progressive": ["progressive.jpg", "palette.png"],
}


def picture(seed: int, width: int, height: int, channels: int) -> Image.Image:
    """Smooth colours and a few edges, which differ under every flip."""
    random = np.random.default_rng(seed)
    coarse = random.integers(0, 256, (5, 6, channels), np.uint8)
    pixels = np.array(Image.fromarray(coarse.squeeze()).resize((width, height), Image.BICUBIC))
    for _ in range(6):
        x, y = random.integers(0, width), random.integers(0, height)
        pixels[y : y + height // 4, x : x + width // 5] = random.integers(0, 256, channels)
    return Image.fromarray(pixels // 8 * 8)


def write_images() -> None:
    picture(1, 500, 230, 3).save(HERE / "wide.png", optimize=True)
    picture(2, 70, 150, 1).save(HERE / "grey.png")
    picture(3, 61, 47, 4).save(HERE / "alpha.png")
    picture(4, 256, 256, 3).quantize(16).save(HERE / "palette.png")
    exif = Image.Exif()
    exif[0x112] = 6
    picture(5, 300, 200, 3).save(HERE / "rotated.jpg", exif=exif, quality=90)
    picture(6, 330, 260, 3).save(HERE / "progressive.jpg", progressive=True, subsampling=0)


def read_image(name: str) -> Image.Image:
    image = ImageOps.exif_transpose(Image.open(HERE / name)).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


class NearTies(torch.overrides.TorchFunctionMode):
    """Finds the rows at which rounding could make sparse attention choose other blocks."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[bool] = []  # From the first row that has a whole block.

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if function is torch.Tensor.topk and keywords == {"dim": 0}:
            scores, count = arguments[0].sort(descending=True).values, arguments[1]
            is_cut = count < len(scores)
            self.found.append(is_cut and scores[count - 1] - scores[count] <= 0.02 * scores.std())
        return function(*arguments, **(keywords or {}))


def expect(model: Any, tokenizer: Any, parts: list[str]) -> dict[str, Any]:
    processor = transformers.Qwen2VLImageProcessorPil(
        patch_size=16,
        image_mean=[0.5, 0.4, 0.6],
        image_std=[0.5, 0.6, 0.4],
        size={"shortest_edge": 64 * TOKEN_PIXELS, "longest_edge": IMAGE_TOKENS * TOKEN_PIXELS},
    )
    names = [part for part in parts if part.endswith((".png", ".jpg"))]
    images = processor([read_image(name) for name in names], return_tensors="pt")
    counts = dict(zip(names, images["image_grid_thw"].prod(1) // 4, strict=True))
    content = "".join(
        f"<|vision_start|>{'<|image_pad|>' * counts[part]}<|vision_end|>" if part in names else part
        for part in parts
    )
    text = f"<|im_start|>user\n{content}<|im_end|>\n<|im_start|>assistant\n"
    prompt = tokenizer.encode(text)

    def top_after(tokens: list[int]) -> list[list[tuple[int, float]]]:
        ids = torch.tensor([tokens])
        kinds = (ids == model.config.image_token_id).int()
        with NearTies() as ties:
            logits = model(ids, mm_token_type_ids=kinds, use_cache=False, **images).logits[0]
        is_tied = [False] * (len(tokens) - len(ties.found)) + ties.found
        return [
            [] if tied else [(int(i), round(float(v), 4)) for v, i in zip(*row, strict=True)]
            for tied, *row in zip(is_tied, *logits.log_softmax(1).topk(3), strict=True)
        ]

    # The reply ends before a token that rounding could change.
    reply: list[int] = []
    while True:
        top = top_after(prompt + reply)
        is_clear = top[-1] and top[-1][0][1] - top[-1][1][1] > 0.02
        if not is_clear or top[-1][0][0] == model.config.image_token_id or len(reply) == 8:
            return {"parts": parts, "prompt": prompt, "reply": reply, "top": top[:-1]}
        reply.append(top[-1][0][0])


def main() -> None:
    torch.set_grad_enabled(False)
    write_images()
    llama_cpp, tokenizer = Path(sys.argv[1]), make_tokenizer()
    for name in CONFIGS:
        model = make_model(name, tokenizer, SEEDS[name])
        cases = {case: expect(model, tokenizer, parts) for case, parts in CASES.items()}
        (HERE / f"{name}.json").write_text(json.dumps(cases, separators=(",", ":")) + "\n")
        with tempfile.TemporaryDirectory() as folder:
            convert(llama_cpp, model, tokenizer, Path(folder), HERE / f"{name}.gguf")


if __name__ == "__main__":
    main()
