"""Markdown tables on standard output, and progress on standard error."""

import sys
from collections.abc import Iterable


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def table(headings: str, rows: Iterable[list[str]]) -> None:
    columns = headings.split(" | ")
    print()
    for cells in (columns, ["---"] * len(columns), *rows):
        print(f"| {' | '.join(cells)} |", flush=True)


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3g}" if seconds < 0.1 else f"{seconds * 1e3:.0f}"
