"""The tables and plots of docs/performance.md."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

DOCS = Path(__file__).resolve().parents[2] / "docs"


def table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Every column but the first holds numbers."""
    rule = ["---", *["---:"] * (len(heads) - 1)]
    return "".join(f"| {' | '.join(row)} |\n" for row in [heads, rule, *rows])


def plot(ratios: dict[str, float]) -> str:
    """A bar for each ratio to llama.cpp, as SVG."""
    left, height = 200, 30 * len(ratios) + 30
    unit = 400 / max(1, *ratios.values())
    parts = [f'<rect width="660" height="{height}" fill="white"/>']
    for row, (case, ratio) in enumerate(ratios.items()):
        y, width = 30 * row + 5, ratio * unit
        parts += [
            f'<text x="{left - 8}" y="{y + 15}" text-anchor="end">{case}</text>',
            f'<rect x="{left}" y="{y}" width="{width:.0f}" height="20" fill="#4c78a8"/>',
            f'<text x="{left + width + 6:.0f}" y="{y + 15}">{ratio:.2f}</text>',
        ]
    parts += [
        f'<path d="M{left + unit:.0f} 0V{height - 22}" stroke="black" stroke-dasharray="4"/>',
        f'<text x="{left + unit:.0f}" y="{height - 7}" text-anchor="middle">llama.cpp</text>',
    ]
    style = f'width="660" height="{height}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {style}>', *parts, "</svg>\n"])


def publish(name: str, text: str, write: bool) -> None:
    """Prints `text`. With `write`, it also replaces the page's part of that name."""
    print(text, flush=True)
    if write:
        path = DOCS / "performance.md"
        between = rf"(?s)(?<=<!-- {name} -->\n).*?(?=<!-- end -->)"
        path.write_text(re.sub(between, lambda _: text, path.read_text(), count=1))
