"""The tables and plots of docs/performance.md."""

import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

DOCS = Path(__file__).resolve().parents[2] / "docs"


def table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Every column but the first holds numbers."""
    rule = ["---", *["---:"] * (len(heads) - 1)]
    return "".join(f"| {' | '.join(row)} |\n" for row in [heads, rule, *rows])


def label(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{text}</text>'


def svg(parts: list[str], height: int) -> str:
    size = f'width="660" height="{height}"'
    start = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([start, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def plot(ratios: dict[str, float]) -> str:
    """A bar for each ratio to llama.cpp, as SVG."""
    left, height = 200, 30 * len(ratios) + 30
    unit = 400 / max(1, *ratios.values())
    parts = []
    for row, (case, ratio) in enumerate(ratios.items()):
        y, width = 30 * row + 5, ratio * unit
        parts += [
            label(left - 8, y + 15, case, "end"),
            f'<rect x="{left}" y="{y}" width="{width:.0f}" height="20" fill="#4c78a8"/>',
            label(left + width + 6, y + 15, f"{ratio:.2f}"),
        ]
    parts += [
        f'<path d="M{left + unit:.0f} 0V{height - 22}" stroke="black" stroke-dasharray="4"/>',
        label(left + unit, height - 7, "llama.cpp", "middle"),
        label(650, height - 7, "Synthetic weights", "end"),
    ]
    return svg(parts, height)


def plot_lines(lines: dict[str, dict[int, float]], x_name: str, y_name: str) -> str:
    """A line for each name, over a logarithmic axis, as SVG."""
    colours = ["#4c78a8", "#f58518", "#54a24b", "#e45756"]
    xs = sorted({x for points in lines.values() for x in points})
    top = max(y for points in lines.values() for y in points.values())

    def place(x: float, y: float) -> tuple[float, float]:
        return 70 + 420 * math.log(x / xs[0]) / math.log(xs[-1] / xs[0]), 270 - 240 * y / top

    parts = ['<path d="M70 30V270H490" fill="none" stroke="black"/>']
    parts += [label(place(x, 0)[0], 288, f"{x:,}", "middle") for x in xs]
    parts += [label(62, place(xs[0], y)[1] + 4, f"{y:,.0f}", "end") for y in (0, top / 2, top)]
    parts += [label(280, 308, x_name, "middle"), label(70, 18, y_name, "middle")]
    for index, (name, points) in enumerate(lines.items()):
        dashes = "none" if index < len(colours) else "5"
        pen = f'fill="none" stroke="{colours[index % len(colours)]}" stroke-dasharray="{dashes}"'
        path = " ".join("{:.0f},{:.0f}".format(*place(x, y)) for x, y in points.items())
        parts += [
            f'<polyline points="{path}" stroke-width="2" {pen}/>',
            f'<path d="M505 {36 + 20 * index}h20" stroke-width="2" {pen}/>',
            label(530, 40 + 20 * index, name),
        ]
    return svg(parts, 320)


def publish(name: str, text: str, write: bool) -> None:
    """Prints `text`. With `write`, it also replaces the page's part of that name."""
    print(text, flush=True)
    if write:
        path = DOCS / "performance.md"
        between = rf"(?s)(?<=<!-- {name} -->\n).*?(?=<!-- end -->)"
        path.write_text(re.sub(between, lambda _: text, path.read_text(), count=1))
