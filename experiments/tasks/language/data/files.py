"""Tells what kind of file a file is, and reads its records, each with its place.

JSON and CSV are read with Python's own parsers, and not with `datasets`. That would lose the line numbers, and would
infer one type for each field: `007` becomes 7, `None` goes missing, and a date becomes a timestamp.
"""

import contextlib
import enum
import json
import re
from collections.abc import Iterator
from pathlib import Path

from ....errors import UserError
from ...readers import csv_rows
from ...readers.files import Progress, read_blocks
from ..extra import needing_the_extra
from .records import is_header
from .values import DECODER, Fields, check_depth, shown, unique_fields

MAX_RECORD_CHARACTERS = 2**28

_TABLE_SIGNATURES = (b"PAR1\x15", b"ARROW1\0", b"\xff\xff\xff\xff")  # Parquet, an Arrow file, an Arrow stream
_JSON_NAME = re.compile(r"(?i)\.(jsonl?|ndjson|jsonlines)\b")
_CSV_NAME = re.compile(r"(?i)\.[ct]sv\b")
_JSON_START = re.compile(r"""[\s\[]*\{\s*("[^"\n]*"|'[^'\n]*')\s*:""")
_BETWEEN_RECORDS = re.compile(r"[\s\ufeff,\[\]]*")  # Files that were joined with `cat` keep their byte order marks.
_SURROGATE_ESCAPE = re.compile(r"(?i)\\ud[89a-f]")
_JSON_ADVICE = 'A JSON file holds objects such as {"text": "..."}, one on each line or all in one array.'

Placed = tuple[str, Fields]  # Where a record stands, as in `chats.jsonl, line 7`, and what it holds.


class Kind(enum.Enum):
    TEXT = "running text"
    JSON = "JSON"
    CSV = "CSV"
    TABLE = "Parquet or Arrow"


def kind_of(path: Path, encoding: str) -> Kind:
    """A file is running text only if neither its name nor its first lines say that it holds records."""
    with contextlib.suppress(OSError), path.open("rb") as file:  # Reading it as text explains the error.
        if file.read(8).startswith(_TABLE_SIGNATURES):
            return Kind.TABLE
    start = next(read_blocks(path, encoding), "")
    lines = [line for line in start.split("\n", 100)[:100] if line.strip()]
    if not lines:
        return Kind.TEXT
    objects = sum(bool(_JSON_START.match(line)) for line in lines)
    if _JSON_START.match(start) or objects > len(lines) / 2 or _JSON_NAME.search(path.name):
        return Kind.JSON
    return Kind.CSV if _CSV_NAME.search(path.name) or _names_columns(lines[0]) else Kind.TEXT


def _names_columns(line: str) -> bool:
    """Whether a line lists fields, a record's among them. Prose that merely has such a word has spaces, too."""
    names = _names(line.split(csv_rows.dialect_of(line)["delimiter"]))
    return len(names) > 1 and is_header(names) and all(re.fullmatch(r"[\w:.-]*|unnamed: \d+", name) for name in names)


def read_records(path: Path, kind: Kind, encoding: str, progress: Progress) -> Iterator[Placed]:
    if kind is Kind.TABLE:
        with needing_the_extra("Parquet and Arrow files"):
            from ..huggingface.tables import read_table
        return read_table(path, progress)
    if kind is Kind.JSON:
        return _read_json(path, read_blocks(path, encoding, progress))
    return _read_csv(path, encoding, progress)


@contextlib.contextmanager
def blamed_on(place: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{place}: {error}") from error


def _read_json(path: Path, blocks: Iterator[str]) -> Iterator[Placed]:
    """The objects in a file, whether lines or an array's commas separate them. It holds only a block and a record."""
    text, start = "", 0
    line, count, open_arrays = 1, 0, 0
    while True:
        gap = _BETWEEN_RECORDS.match(text, start)
        assert gap
        start = gap.end()
        line += gap[0].count("\n")
        open_arrays += gap[0].count("[") - gap[0].count("]")
        place = f"{path}, line {line}" + (f", record {count + 1}" if open_arrays else "")
        try:
            with blamed_on(place):
                fields, end = _parse_object(text, start)
        except json.JSONDecodeError as error:
            may_go_on = "\n" not in text[error.pos :]
            if may_go_on and (more := _read_more(blocks, len(text) - start, place)):
                text, start = text[start:] + more, 0
                continue
            if start == len(text) and not open_arrays:
                return
            cause = error.msg.removesuffix(" at") if start < len(text) else "the brackets of its array don't match"
            near = text[max(start, error.pos - 20) : error.pos + 20]
            raise UserError(f"{place}: This is not JSON ({cause}, near {near!r}). {_JSON_ADVICE}") from error
        yield place, fields
        line += text.count("\n", start, end)
        start, count = end, count + 1


def _read_more(blocks: Iterator[str], held: int, place: str) -> str:
    """At least as much again as is held, so that a long record is parsed only a few times."""
    if held > MAX_RECORD_CHARACTERS:
        raise UserError(f"{place}: This record has over {MAX_RECORD_CHARACTERS:,} characters. {_JSON_ADVICE}")
    more = ""
    while len(more) <= held and (block := next(blocks, "")):
        more += block
    return more


def _parse_object(text: str, start: int) -> tuple[Fields, int]:
    """The object at `start`, and where it ends."""
    try:
        fields, end = DECODER.raw_decode(text, start)
        if _SURROGATE_ESCAPE.search(text, start, end):
            json.dumps(fields, ensure_ascii=False).encode()
    except json.JSONDecodeError:
        raise
    except UnicodeEncodeError as error:
        raise UserError(f"{error.object[error.start]!a} is half of a character. Complete it or remove it.") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"This is not JSON that can be read ({error}). {_JSON_ADVICE}") from error
    if not isinstance(fields, dict):
        check_depth(fields)
        raise UserError(f"This is {shown(fields)}, not an object. {_JSON_ADVICE}")
    return fields, end


def _read_csv(path: Path, encoding: str, progress: Progress) -> Iterator[Placed]:
    """Every cell is text, exactly as it stands."""
    first = next(filter(str.strip, csv_rows.read_lines(path, encoding)))
    commonest_first = "".join(sorted(";|,", key=first.count, reverse=True))  # A name may hold one of these.
    dialect = csv_rows.dialect_of(first, f"\t{commonest_first}")
    header: list[str] = []
    for line, cells in csv_rows.read_rows(path, encoding, dialect, progress):
        with blamed_on(place := f"{path}, line {line}"):
            if not header:
                header = _names(cells)
                unique_fields([(name, None) for name in header if name])
            elif _names(cells) != header:  # Files that were joined repeat it.
                yield place, _csv_fields(header, cells)


def _csv_fields(header: list[str], cells: list[str]) -> Fields:
    named = max((number for number, name in enumerate(header, 1) if name), default=0)
    if len(cells) < named or "".join(cells[named:]).strip():
        raise UserError(
            f"This row has {len(cells)} cells, and the first row names {named}. The first row must name the columns, "
            "and a cell that holds the delimiter or a line break must be in quotes."
        )
    return {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().strip('\ufeff"').lower() for cell in cells]
