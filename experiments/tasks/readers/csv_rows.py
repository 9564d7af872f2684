"""The rows of a CSV file, each cell as it was written."""

import csv
import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...errors import UserError
from .files import Progress, read_blocks

MAX_LINE_CHARACTERS = 2**24  # And of a cell.
DELIMITERS = ";|\t,"  # By preference, as a comma may be a decimal mark.

Row = tuple[int, list[str]]  # The number of its first line, and its cells.
Dialect = dict[str, Any]  # Options of `csv.reader`.


def dialect_of(line: str, delimiters: str = DELIMITERS) -> Dialect:
    """That of a file with this line in it."""
    bare = re.sub(r",\s+", ",", re.sub('"[^"]*"', "x", line))
    delimiter = next((each for each in delimiters if each in bare), ",")
    return {"delimiter": delimiter, "skipinitialspace": delimiter == " " or f"{delimiter} " in line}


def read_lines(path: Path, encoding: str | None, progress: Progress = int) -> Iterator[str]:
    unended = ""
    for block in read_blocks(path, encoding, progress):
        *lines, unended = (unended + block).split("\n")
        if len(unended) > MAX_LINE_CHARACTERS:
            raise UserError(f"{path} has a line of over {MAX_LINE_CHARACTERS:,} characters. Put one row on a line.")
        yield from (f"{line}\n" for line in lines)
    yield unended.rstrip("\x1a")  # DOS marked a file's end with that.


def read_rows(path: Path, encoding: str | None, dialect: Dialect, progress: Progress = int) -> Iterator[Row]:
    """Without blank rows, and without Excel's hint at the delimiter."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    reader = csv.reader(read_lines(path, encoding, progress), strict=True, **dialect)
    may_lack_quoting = functools.cache(lambda: _has_a_row_on_each_line(path, encoding, dialect["delimiter"]))
    line = 1
    try:
        for cells in reader:
            if reader.line_num > line and _may_be_several_rows(cells, dialect["delimiter"]) and may_lack_quoting():
                raise UserError(
                    f'{path}, line {line}: a " here and one on line {reader.line_num} could enclose one cell, or be '
                    "text in separate rows. If they are text, put those two cells in quotes and double the quotes "
                    "inside them. If they enclose a cell, put the names in the first row in quotes too."
                )
            if any(map(str.strip, cells)) and (line, cells[0]) != (1, "sep="):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line}: This is not CSV ({error}). Close each quoted cell, and double the quotes inside it."
        ) from error


def _may_be_several_rows(cells: list[str], delimiter: str) -> bool:
    """Doubled quotes show that a CSV was quoted on purpose. A TSV often isn't, whatever its cells hold."""
    text = "".join(cells)
    return (delimiter in text or text == cells[0]) and (delimiter == "\t" or '"' not in text)


def _has_a_row_on_each_line(path: Path, encoding: str | None, delimiter: str) -> bool:
    """Whether the file is also a table if its quotes are mere text."""
    lines = (line for line in read_lines(path, encoding) if line.strip() and not line.startswith("sep="))
    first = next(lines)
    padding = f"{delimiter}\n"  # A row may end in empty cells.
    count = first.rstrip(padding).count(delimiter)
    if delimiter == "\t" and count:  # Text has few tabs, so a line with any is a row, if a ragged one.
        return '"' not in first and all(delimiter in line for line in lines)
    fits = (line.rstrip(padding).count(delimiter) <= count <= line.count(delimiter) for line in lines)
    return '"' not in first and all(fits)
