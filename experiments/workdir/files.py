"""Writing files so that a crash or a full disk leaves either the old contents or the new."""

import contextlib
import csv
import hashlib
import io
import json
import math
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from etils import epath

from .buckets import in_bucket


def sync(path: Path) -> None:
    """Waits until a file, or a folder's list of entries, is on disk."""
    if in_bucket(path):
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def checksum_of_files(paths: Iterable[Path]) -> str:
    """Of their names and contents, wherever they lie."""
    listing = sorted((path.name, checksum(path)) for path in paths)
    return hashlib.sha256(to_json(listing).encode()).hexdigest()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path with the same suffix, which replaces `path` if the block succeeds."""
    if in_bucket(path):  # An upload appears whole or not at all.
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder, path.name)
            epath.Path(folder, path.name).copy(path, overwrite=True)
        return
    temporary = path.with_name(f".writing-{path.name}")
    try:
        yield temporary
        sync(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8", newline="")


def write_json(path: Path, value: Any) -> None:
    write_text(path, to_json(value, indent=2) + "\n")


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, which has no NaN or infinity: they become null."""
    return json.dumps(_without_nonfinite(value), indent=indent, allow_nan=False)


def to_csv(rows: Iterable[Iterable[Any]]) -> str:
    """Lists and dictionaries become JSON. Text that a spreadsheet would run as a formula gets a leading `'`."""

    def cell(value: Any) -> Any:
        if isinstance(value, str) and (value.lstrip().startswith(("=", "+", "-", "@")) or value[:1] in ("\t", "\r")):
            return f"'{value}"
        return to_json(value) if isinstance(value, list | dict) else value

    text = io.StringIO()
    csv.writer(text).writerows(map(cell, row) for row in rows)
    return text.getvalue()


def _without_nonfinite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nonfinite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_nonfinite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
