"""Reads a file as text, a block at a time, the same however it was saved."""

import contextlib
import gzip
import io
import re
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from charset_normalizer.utils import identify_sig_or_bom

from ....errors import UserError

BLOCK_CHARACTERS = 2**20

_GZIP_SIGNATURE = b"\x1f\x8b"
_ARCHIVE_SIGNATURE = re.compile(rb"\x1f\x8b|PK\x03\x04|\xfd7zXZ|\x28\xb5\x2f\xfd|BZh[1-9]1AY|(?s:.{257})ustar[\0 ]")
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # NUL, and what `surrogateescape` makes of a byte that can't be decoded
# A space that follows a word begins the next word, so cutting there changes no token.
_WORD_START = re.compile(r"(?<=\S) ")

Progress = Callable[[int], object]  # Is told how many more of a file's bytes have been read.


def read_blocks(path: Path, encoding: str, progress: Progress = int) -> Iterator[str]:
    """A file's text, gunzipped, with `\\n` as its line end. A block ends with a line, unless the line is very long.

    A byte order mark overrides `encoding`.
    """
    with _explained(path), path.open("rb") as file:
        content: Any = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_SIGNATURE) else file
        start = content.peek(512)
        if _ARCHIVE_SIGNATURE.match(start):
            raise UserError(f"{path} is an archive, or is compressed with something other than gzip. Unpack it.")
        encoding = identify_sig_or_bom(start)[0] or encoding
        line, bytes_read = 1, 0
        with io.TextIOWrapper(content, encoding, errors="surrogateescape") as text:
            while block := text.read(BLOCK_CHARACTERS) + text.readline(BLOCK_CHARACTERS):
                _check_is_text(block, path, line, encoding)
                yield block if bytes_read else block.removeprefix("\ufeff")
                line += block.count("\n")
                progress(file.tell() - bytes_read)
                bytes_read = file.tell()


def normalized(text: str) -> str:
    """Line ends become `\\n`, and accents are composed."""
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))


def whole_words(blocks: Iterable[str]) -> Iterator[str]:
    """The same text in pieces that can be tokenized one by one. Where it has no spaces, a line break has to do."""
    text = ""
    for block in blocks:
        text += block
        while word := _WORD_START.search(text, BLOCK_CHARACTERS):
            yield text[: word.start()]
            text = text[word.start() :]
        if len(text) > 2 * BLOCK_CHARACTERS:
            end = text.rfind("\n") + 1 or len(text)
            yield text[:end]
            text = text[end:]
    yield text


def _check_is_text(block: str, path: Path, first_line: int, encoding: str) -> None:
    found = _NOT_TEXT.search(block)
    if not found:
        return
    if "\0" in block:
        raise UserError(
            f"{path} holds NUL characters, so it is not text in {encoding}. If it is UTF-16 without a byte order mark, "
            "pass --config.text_encoding=utf-16-le or utf-16-be."
        )
    line = first_line + block.count("\n", 0, found.start())
    raise UserError(
        f"{path} is not {encoding}: line {line} has the byte 0x{ord(found[0]) & 0xFF:02x}. Save it as UTF-8, "
        "or name its encoding, such as --config.text_encoding=cp1252."
    )


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is a damaged gzip file: {error}. Copy or compress it again.") from error
    except OSError as error:
        raise UserError(f"Can't read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise UserError(f"Can't decode {path}: {error}. Save it as UTF-8, or set text_encoding.") from error
