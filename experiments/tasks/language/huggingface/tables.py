"""Reads Parquet and Arrow files, and fetches the Hub's data sets, with `datasets`."""

import glob
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets
import pyarrow
import pyarrow.parquet

from ....errors import Missing, UserError, suggest
from ..data.files import Placed
from ..data.text import Progress

_BATCH_ROWS = 256


def download_splits(name: str, subset: str | None, split: str | None) -> dict[str, list[Path]]:
    """The Arrow files of each split of a data set on the Hub, or of the one named. It is downloaded once."""
    try:
        splits = datasets.load_dataset(name, subset)
    except Exception as error:  # The client passes on its HTTP library's errors, which share no base with its own.
        raise Missing(
            f"{name!r} is not a file or a folder, and Hugging Face didn't supply a data set of that name:\n"
            f"  {error}\nCheck the name and the connection, and set HF_TOKEN if it is private. "
            "Name a subset as OWNER/NAME:SUBSET:SPLIT."
        ) from error
    if split is not None and split not in splits:
        raise UserError(f"{name} has no split {split!r}. {suggest(split, splits)}")
    chosen = list(splits) if split is None else [split]
    return {each: [Path(file["filename"]) for file in splits[each].cache_files] for each in chosen}


def read_table(path: Path, progress: Progress) -> Iterator[Placed]:
    try:
        rows, num_rows = _open(path)
        size = path.stat().st_size
        bytes_per_row = size // num_rows if num_rows else 0
        for number, row in enumerate(rows.decode(False), 1):  # Images and sound stay as bytes.
            yield f"{path}, row {number}", _without_nulls(row)
            progress(bytes_per_row)
        progress(size - bytes_per_row * num_rows)
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise UserError(f"Can't read {path} as Parquet or Arrow: {error}. It may be cut short.") from error


def _open(path: Path) -> tuple[datasets.IterableDataset, int]:
    """The rows, and their number. An Arrow stream doesn't state it, and gives 0."""
    with path.open("rb") as file:
        if file.read(4) != b"PAR1":
            return datasets.IterableDataset.from_file(str(path)), 0
    num_rows = pyarrow.parquet.read_metadata(path).num_rows
    return datasets.IterableDataset.from_parquet(glob.escape(str(path.absolute())), batch_size=_BATCH_ROWS), num_rows


def _without_nulls(value: Any) -> Any:
    """A column's objects all have the same fields, so one tool's call is filled with null for every other's."""
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
