"""Writing files so that a crash or a full disk leaves either the old contents or the new."""

import contextlib
import csv
import hashlib
import io
import json
import math
import os
import re
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ..errors import UserError
from .buckets import in_bucket, move_file

# Of the workdir's files and of checkpoints.
FORMAT_VERSION = 1

# A spreadsheet may take a `;`, a tab or a line break for the end of a cell, whatever quotes are around it.
_FORMULA_START = re.compile(r"""(?:^|(?<=[;\t\r\n]))(?=[\s"]*[=+\-@])|^(?=[\t\r])""")
_SIGNED_NUMBER = re.compile(r"[+-](\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)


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


def read_json(path: Path) -> dict[str, Any] | None:
    if not path.exists():
        return None
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not a JSON object ({error}). Restore it, or choose another workdir.") from error


def check_format_version(contents: Mapping[str, Any], path: Path) -> None:
    if contents.get("format_version") != FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {contents.get('format_version')}, and this release reads {FORMAT_VERSION}. "
            "Use the release of scaled-training that wrote it, or choose another workdir."
        )


def write_text(path: Path, text: str) -> None:
    """By way of another name, in a bucket too: its client commits even an upload that was interrupted."""
    writer = f"{uuid.uuid4().hex}-" if in_bucket(path) else ""  # There no lock keeps two writers apart.
    temporary = path.with_name(f".writing-{writer}{path.name}")
    try:
        temporary.write_bytes(text.encode())
        sync(temporary)
        (move_file if in_bucket(path) else os.replace)(temporary, path)
    except BaseException:
        with contextlib.suppress(Exception):
            temporary.unlink()
        raise


def write_json(path: Path, value: Any) -> None:
    write_text(path, to_json(value, indent=2) + "\n")


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, which has no NaN or infinity: they become null."""
    return json.dumps(_without_nonfinite(value), indent=indent, allow_nan=False)


def to_csv(rows: Iterable[Iterable[Any]]) -> str:
    """Lists and dictionaries become JSON. A `'` goes in front of whatever a spreadsheet would run as a formula."""

    def cell(value: Any) -> Any:
        value = to_json(value) if isinstance(value, list | dict) else value
        if isinstance(value, str) and not _SIGNED_NUMBER.fullmatch(value):
            return _FORMULA_START.sub("'", value)
        return value

    text = io.StringIO()
    csv.writer(text).writerows(map(cell, row) for row in rows)
    return text.getvalue()


def _without_nonfinite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nonfinite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_nonfinite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
