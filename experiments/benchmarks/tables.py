"""Prints rows of figures as they arrive."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def print_header(name: str, columns: Mapping[str, str]) -> None:
    """`columns` gives the title for each of a row's keys."""
    print(f"\n{name:<14}" + "".join(f"{title:>15}" for title in columns.values()), flush=True)


def print_row(row: Mapping[str, Any], columns: Mapping[str, str]) -> None:
    if "error" in row:
        cells = f"fails: {row['error'][:100]}"
    else:
        cells = "".join(f"{'-':>15}" if row[key] is None else f"{row[key]:>15.2f}" for key in columns)
    print(f"{row['contender']:<14}{cells}", flush=True)
