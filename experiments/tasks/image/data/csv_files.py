"""CSV files with one image a row, as spreadsheets, pandas and NumPy save them."""

import collections
import csv
import io
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from charset_normalizer.utils import identify_sig_or_bom

from ....errors import UserError
from .images import Options, Split, check_size, compact, opened

MAX_LINE_CHARACTERS = 2**24
_MAX_LINES_BEFORE_DATA = 20
_CHUNK_VALUES = 2**17
_DELIMITERS = ";|\t, "  # By preference: a comma may be a decimal mark, and a space may be padding.
_LABEL_NAMES = {"label", "labels", "class", "target", "digit", "y"}
_INDEX_NAME = re.compile(r"|unnamed: 0|index|(?!label|class|target|digit|categ).*id")
_MAYBE_THOUSANDS = re.compile(r"\W*[1-9][0-9]{0,2}([.,])[0-9]{3}\W*")
_ASK = "Which column holds the labels? Give its name or number: --config.label_column=COLUMN"

Row = tuple[int, list[str]]  # A line's number, and its cells.


class _Numbers(dict[str, float]):
    """The value of each cell, or NaN. Pixels repeat, so each spelling is converted once."""

    def __missing__(self, cell: str) -> float:
        try:
            self[cell] = float(cell.strip().strip("\"'").replace(",", ".").replace("\u2212", "-").replace("_", "?"))
        except ValueError:
            self[cell] = math.nan
        return self[cell]


def read_csv(path: Path, split: str, options: Options) -> Split:
    images, labels, columns, has_decimals = [], [], list[int](), False
    with opened(path) as file:
        encoding = identify_sig_or_bom(file.peek(4)[:4])[0] or "utf-8"  # type: ignore[attr-defined]
        with io.TextIOWrapper(file, encoding, errors="replace") as text:
            delimiter, header, rows = _table(_lines(text, path), path)
            while chunk := list(itertools.islice(rows, max(8, _CHUNK_VALUES // len(header)))):
                numbers, values = _Numbers(), np.full((len(chunk), len(header)), math.nan)
                for row, (_, cells) in zip(values, chunk, strict=True):
                    row[: len(cells)] = np.fromiter(map(numbers.__getitem__, cells), float, min(len(cells), len(row)))
                columns = columns or _columns(header, values, str(options.label_column), path)
                values = values.take(columns, axis=1)
                _check_rows(chunk, values, columns, len(header), path)
                has_decimals = has_decimals or _has_decimals(chunk, values, columns, delimiter, path)
                labels += values[:, 0].tolist()
                images.append(compact(values[:, 1:]))
                check_size((len(labels), len(header)), max(part.itemsize for part in images), path)
    is_named = options.label_column or header[columns[0]] in _LABEL_NAMES
    if split == "train" and not is_named and len(set(labels)) == len(labels) > 10:
        raise UserError(f"{path}: no two rows share a label in column {columns[0] + 1}. {_ASK}")
    pixels = np.concatenate(images)
    if len(pixels) > 3 and pixels[-1].any() and np.allclose(pixels[:-1].sum(axis=0, dtype=float), pixels[-1], 1e-4):
        raise UserError(f"{path}: the last row is the total of the others, and not an image. Remove it.")
    is_first_by_default = (
        not is_named and columns[0] < min(columns[1:], default=0) and not _is_numbered(header, columns)
    )
    if is_first_by_default and _ends_in_labels(np.array(labels), pixels):
        raise UserError(
            f"{path}: the last column, {columns[-1] + 1}, looks more like labels than column {columns[0] + 1}. {_ASK}"
        )
    return Split.of(pixels, np.array(labels), path, path)


def _is_numbered(header: Sequence[str], columns: Sequence[int]) -> bool:
    """Whether the header numbers the pixels, and so sets the label apart from them."""
    label, *pixels = (re.sub("[0-9]+", "#", header[column]) for column in columns)
    return len(set(pixels)) == 1 and label != pixels[0]


def _ends_in_labels(first: np.ndarray, others: np.ndarray) -> bool:
    """A column of pixels is distributed much like its neighbour, and a column of labels is not."""
    if others.shape[1] < 2:
        return False
    last = others[:, -1]
    could_be_labels = 1 < len(np.unique(last)) < len(last) and np.array_equal(last, np.floor(last))
    return could_be_labels and _distance(last, others[:, -2]) > _distance(first, others[:, 0])


def _distance(column: np.ndarray, other: np.ndarray) -> int:
    """Kolmogorov and Smirnov's, in rows: the most by which their counts of values up to some limit differ."""
    limits = np.union1d(column, other)
    below, others_below = (np.searchsorted(np.sort(values), limits, side="right") for values in (column, other))
    return int(np.abs(below - others_below).max())


def _lines(text: io.TextIOWrapper, path: Path) -> Iterator[tuple[int, str]]:
    """The lines with something on them, without the empty cells that spreadsheets add on the right."""
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS), ""), start=1):
        if len(line) == MAX_LINE_CHARACTERS:
            raise UserError(f"{path}, line {number}: over {MAX_LINE_CHARACTERS:,} characters. Put one image on a line.")
        line = line.replace("\xa0", " ").lstrip("\ufeff ").rstrip(_DELIMITERS + "\n\x1a")
        if line.strip(_DELIMITERS + '"'):
            yield number, line


def _table(lines: Iterator[tuple[int, str]], path: Path) -> tuple[str, list[str], Iterator[Row]]:
    """The delimiter, the names of the columns (empty without a header) and the images, from below any titles."""
    sniffer, above = csv.Sniffer(), list[str]()
    sniffer.preferred = list(_DELIMITERS)
    for number, line in itertools.islice(lines, _MAX_LINES_BEFORE_DATA):
        sample = ",".join(part.strip() for part in re.sub("[\"']", "", line).split(",")) + " "
        delimiter = sniffer.sniff(sample, _DELIMITERS).delimiter
        if _is_image(cells := _cells(line, delimiter), delimiter, f"{path}, line {number}"):
            break
        above.append(line)
    else:
        raise UserError(f"{path} does not start with images. Each row must be a label and then the pixels, as numbers.")
    # A title is one cell, unless spaces separate them.
    widths = range(len(cells), len(cells) + 1 if delimiter == " " else MAX_LINE_CHARACTERS)
    header = next((text for text in reversed(above) if len(_cells(text, delimiter)) in widths), None)
    names = [name.strip().strip("\"' ").lower().lstrip("# ") for name in _cells(header or "", delimiter)]
    rows = ((n, _cells(text, delimiter)) for n, text in itertools.chain([(number, line)], lines) if text != header)
    return delimiter, names or ["?"] * len(cells), rows


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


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


def _columns(names: Sequence[str], values: np.ndarray, wanted: str, path: Path) -> list[int]:
    """The label's column, then the pixels' in order. Numbered names, such as pixel7 or 1x8, mark and place pixels.

    Without them, every column is a pixel but for the label and the row numbers that pandas and R write in front.
    """
    patterns = [re.sub("[0-9]+", "#", name) for name in names]
    commonest = collections.Counter(patterns).most_common(1)[0][0]
    pixels = [column for column, pattern in enumerate(patterns) if pattern == commonest and "#" in pattern]
    pixels = pixels if len(pixels) < len(names) and _is_square(len(pixels)) else []
    others = sorted(set(range(len(names))) - set(pixels))
    found = [column for column in others if names[column] in ({wanted.strip().lower()} if wanted else _LABEL_NAMES)]
    found = found or [column for column in others if str(column + 1) == wanted]
    if not pixels and found != [0] and _INDEX_NAME.fullmatch(names[0]) and _is_square(len(names) - 2):
        others.remove(0)
    if not found and not wanted:
        found = [column for column in others if not _INDEX_NAME.fullmatch(names[column])] if pixels else []
        found = found or others[:1]
        for fits in (lambda x: np.mean(x == np.floor(x)) > 0.5, lambda x: len(set(x)) < len(x)):  # Whole; repeated.
            found = [column for column in found if len(found) == 1 or fits(values[:, column])]
        found = found if len(found) == 1 else []
    if not found:
        listed = ", ".join(f"{column + 1} ({names[column]})" for column in others[:6])
        raise UserError(f"{path} has {f'no column {wanted}, but ' * bool(wanted)}the columns {listed}. {_ASK}")
    pixels.sort(key=lambda column: [int(number) for number in re.findall("[0-9]{1,9}", names[column])])
    return [found[0], *(pixels or (column for column in others if column != found[0]))]


def _is_square(count: int) -> bool:
    return count > 1 and math.isqrt(count) ** 2 == count


def _check_rows(rows: Sequence[Row], values: np.ndarray, columns: Sequence[int], width: int, path: Path) -> None:
    for (number, cells), finite, last in zip(rows, np.isfinite(values), itertools.repeat(max(columns)), strict=False):
        if not last < len(cells) <= width:
            raise UserError(
                f"{path}, line {number}: its width is {len(cells)}, not {width} values. The file is truncated, "
                "a row ends in empty cells, or one of those rows is not an image: mend or remove it."
            )
        if not finite.all():
            column = columns[finite.argmin()]
            cell = repr(cells[column][:30]) if cells[column].strip() else "an empty cell"
            raise UserError(f"{path}, line {number}, column {column + 1}: {cell} is not a number. Mend that row.")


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
