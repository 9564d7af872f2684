"""Tables as text."""

from __future__ import annotations

from collections.abc import Sequence


def aligned(table: Sequence[Sequence[str]], text_columns: int) -> list[str]:
    """The table's lines. Its first columns are set flush left, and the numbers after them flush right."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return [
        "  ".join(cell.ljust(widths[i]) if i < text_columns else cell.rjust(widths[i]) for i, cell in enumerate(line))
        for line in table
    ]
