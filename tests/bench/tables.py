"""Prints results as Markdown tables."""

from collections.abc import Iterable, Sequence


def print_table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Every column but the first holds numbers."""
    rule = ["---", *["---:"] * (len(heads) - 1)]
    print("".join(f"| {' | '.join(row)} |\n" for row in [heads, rule, *rows]), flush=True)
