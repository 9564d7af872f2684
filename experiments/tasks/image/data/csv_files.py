"""CSV files with one image a row, as spreadsheets, pandas and NumPy save them."""

import collections
import csv
import itertools
import math
import operator
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ....errors import UserError
from ...readers.csv_rows import DELIMITERS, Row, dialect_of, read_lines, read_rows
from .images import Options, Split, check_size, compact

_MAX_LINES_BEFORE_DATA = 20
_CHUNK_VALUES = 2**17
_PADDING = " \t\n\xa0\ufeff"
_LABEL_NAMES = {"label", "labels", "class", "target", "digit", "y"}
_MAYBE_THOUSANDS = re.compile(r"\W*[1-9][0-9]{0,2}([.,])[0-9]{3}\W*")
_ASK = "Which column holds the labels? Give its name or number: --config.label_column=COLUMN"


class _Numbers(dict[str, float]):
    """The value of each cell, or NaN. Pixels repeat, so each spelling is converted once."""

    def __missing__(self, cell: str) -> float:
        try:
            self[cell] = float(_bare(cell).replace(",", ".").replace("\u2212", "-").replace("_", "?"))
        except ValueError:
            self[cell] = math.nan
        return self[cell]


def read_csv(path: Path, split: str, options: Options) -> Split:
    delimiter, header, rows = _table(path)
    columns, is_set_apart = _columns(header, str(options.label_column), path)
    images, labels, has_decimals = [], [], False
    while chunk := list(itertools.islice(rows, max(8, _CHUNK_VALUES // len(header)))):
        values = _values(chunk, columns, len(header), path)
        has_decimals = has_decimals or _has_decimals(chunk, values, columns, delimiter, path)
        labels += values[:, 0].tolist()
        images.append(compact(values[:, 1:]))
        check_size((len(labels), len(header)), max(part.itemsize for part in images), path)
    pixels = np.concatenate(images)
    if len(pixels) > 3 and pixels[-1].any() and np.allclose(pixels[:-1].sum(axis=0, dtype=float), pixels[-1], 1e-4):
        raise UserError(f"{path}: the last row is the total of the others, and not an image. Remove it.")
    is_named = options.label_column or header[columns[0]] in _LABEL_NAMES
    if split == "train" and not is_named and len(set(labels)) == len(labels) > 10:
        raise UserError(f"{path}: no two rows share a label in column {columns[0] + 1}. {_ASK}")
    if not is_set_apart and _may_be_labels(pixels[:, -1:].ravel(), labels):
        raise UserError(f"{path} doesn't say if its labels are in column 1 or in column {len(header)}. {_ASK}")
    return Split.of(pixels, np.array(labels), path, path)


def _may_be_labels(last: np.ndarray, first: Sequence[float]) -> bool:
    """Labels usually come first. That is certain only if the last column is no labels, as a blank corner is not."""
    is_blank = set(last.tolist()) in ({0}, {255}, {-1}) and len(set(first)) > 1
    return not is_blank and np.array_equal(last, np.floor(last))


def _table(path: Path) -> tuple[str, list[str], Iterator[Row]]:
    """The delimiter, the names of the columns (each `?` without a header) and the images, from below any titles."""
    lines = ((number, line) for number, line in enumerate(read_lines(path, None), 1) if line.strip())
    for start, line in itertools.islice(lines, _MAX_LINES_BEFORE_DATA):
        dialect = dialect_of(line.strip(DELIMITERS + _PADDING), f"{DELIMITERS} ")
        first = _trimmed(next(csv.reader([line], **dialect)))
        if first and _is_image(first, dialect["delimiter"], f"{path}, line {start}"):
            break
    else:
        raise UserError(f"{path} does not start with images. Each row must be a label and then the pixels, as numbers.")
    rows = ((number, _trimmed(cells)) for number, cells in read_rows(path, None, dialect))
    header: list[str] = []
    while (row := next(rows))[0] < start:
        # A title is one cell, unless spaces separate them.
        if len(row[1]) == len(first) or (len(row[1]) > len(first) and dialect["delimiter"] != " "):
            header = row[1]
    names = [_bare(name).lower().lstrip("# ") for name in header] or ["?"] * len(first)
    return dialect["delimiter"], names, (each for each in itertools.chain([row], rows) if each[1] != header)


def _bare(cell: str) -> str:
    return cell.strip(f"{_PADDING}\"'")


def _trimmed(cells: list[str]) -> list[str]:
    """Without the empty cells that spreadsheets add on the right."""
    while cells and not cells[-1].strip():
        cells.pop()
    return cells


def _is_image(cells: Sequence[str], delimiter: str, place: str) -> bool:
    """A row with a few bad cells counts, so that it is reported and not dropped as if it were a header."""
    numbers = np.array(list(map(_Numbers().__getitem__, cells)))
    words = np.isnan(numbers)
    if words.mean() >= 0.5 or (delimiter == " " and words.any() and len(cells) < 16):
        return False
    if len(cells) == 1:
        raise UserError(f"{place} is a single number. Each row must be a label and then the pixels.")
    # pandas names columns 0, 1, 2, ..., and counts afresh for each table that was joined on, such as the labels.
    runs = np.split(numbers[~words], np.flatnonzero(np.diff(numbers[~words]) != 1) + 1)
    if max(map(len, runs)) < max(4, sum(map(len, runs)) - 2) or any(run[0] not in (0, 1) for run in runs):
        return True
    if len(runs) > 1 or (not words.any() and numbers[-1] <= 255):
        raise UserError(
            f"{place} counts {', '.join(cells[:4])}, ..., so it could be a header or an image. "
            "If it is a header, name the labels' column label. If it is an image, move it below another."
        )
    return False


def _columns(names: Sequence[str], wanted: str, path: Path) -> tuple[list[int], bool]:
    """The label's column and then the pixels', and whether the header or `wanted` sets the label apart.

    Numbered names, such as pixel7 or 1x8, mark and place pixels. The row numbers of pandas and R have no name.
    """
    patterns = [re.sub("[0-9]+", "#", name) for name in names]
    commonest = collections.Counter(patterns).most_common(1)[0][0]
    pixels = [column for column, pattern in enumerate(patterns) if pattern == commonest and "#" in pattern]
    pixels = pixels if 1 < len(pixels) < len(names) and math.isqrt(len(pixels)) ** 2 == len(pixels) else []
    pixels.sort(key=lambda column: [int(number) for number in re.findall("[0-9]{1,9}", names[column])])
    others = sorted({column for column, name in enumerate(names) if name or str(column + 1) == wanted} - set(pixels))
    found = [column for column in others if names[column] in ({wanted.strip().lower()} if wanted else _LABEL_NAMES)]
    found = found or [column for column in others if str(column + 1) == wanted]
    is_set_apart = bool(found or pixels)
    if not found and not wanted:
        found = others if pixels else others[:1]
    if len(found) != 1:
        listed = ", ".join(f"{column + 1} ({names[column]})" for column in (found or others or range(len(names)))[:6])
        lacking = f"no column {wanted}, but " if wanted and not found else ""
        raise UserError(f"{path} has {lacking}the columns {listed}. {_ASK}")
    return [found[0], *(pixels or (column for column in others if column != found[0]))], is_set_apart


def _values(rows: Sequence[Row], columns: Sequence[int], width: int, path: Path) -> np.ndarray:
    numbers, values, last = _Numbers(), np.empty((len(rows), len(columns))), max(columns)
    used = operator.itemgetter(*columns)
    for row, (number, cells) in zip(values, rows, strict=True):
        if not last < len(cells) <= width:
            raise UserError(
                f"{path}, line {number}: its width is {len(cells)}, not {width} values. The file is truncated, "
                "a row ends in empty cells, or one of those rows is not an image: mend or remove it."
            )
        row[:] = np.fromiter(map(numbers.__getitem__, used(cells)), float, len(columns))
        if not np.isfinite(row).all():
            column = columns[int(np.isfinite(row).argmin())]
            cell = repr(cells[column][:30]) if cells[column].strip() else "an empty cell"
            raise UserError(f"{path}, line {number}, column {column + 1}: {cell} is not a number. Mend that row.")
    return values


def _has_decimals(rows: Sequence[Row], values: np.ndarray, columns: Sequence[int], delimiter: str, path: Path) -> bool:
    """Whether some value has a fraction. Refuses if each of those could be a whole number, as 45,489 could."""
    example = ""
    for row, position in (divmod(int(i), len(columns)) for i in np.flatnonzero(values != np.floor(values))):
        match = _MAYBE_THOUSANDS.fullmatch(rows[row][1][columns[position]])
        if not match or (match[1], delimiter) == (".", ","):  # Where commas separate, points don't group thousands.
            return True
        example = example or f"line {rows[row][0]}, column {columns[position] + 1}: the {match[1]!r} in {match[0]}"
    if example:
        raise UserError(
            f"{path}, {example} could mark decimals or thousands. "
            "Save the file without thousands separators, or with more than three decimals."
        )
    return False
