"""Reads a file's bytes, or its text a block at a time, the same however it was saved."""

import contextlib
import gzip
import io
import os
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from charset_normalizer.utils import identify_sig_or_bom

from ...errors import UserError

BLOCK_CHARACTERS = 2**20

_GZIP_SIGNATURE = b"\x1f\x8b"
_UNDECODED = re.compile("[\udc80-\udcff]")  # What `surrogateescape` makes of a byte that can't be decoded.

Progress = Callable[[int], object]  # Is told how many more of a file's bytes have been read.


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    """A file's bytes, gunzipped if they are gzip's: browsers unpack files and keep the name. A failure is a message."""
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_SIGNATURE) else file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is a truncated or damaged gzip file ({error}). Download or copy it again.") from error
    except UnicodeError as error:
        raise UserError(f"Can't decode {path}: {error}. Save it as UTF-8.") from error
    except OSError as error:
        raise UserError(f"Can't read {path}: {error.strerror}.") from error


def read_blocks(path: Path, encoding: str | None, progress: Progress = int) -> Iterator[str]:
    """A file's text, with `\\n` as its line end. A block ends with a line, unless the line is very long.

    A byte order mark overrides `encoding`. None is for a file of numbers: UTF-8, with any other bytes replaced.
    """
    with opened(path) as file:
        errors = "surrogateescape" if encoding else "replace"
        encoding = identify_sig_or_bom(file.peek(4))[0] or encoding or "utf-8"
        line, bytes_read = 1, 0
        with io.TextIOWrapper(file, encoding, errors) as text:
            while block := text.read(BLOCK_CHARACTERS) + text.readline(BLOCK_CHARACTERS):
                _check_is_text(block, path, line, encoding)
                yield block if bytes_read else block.removeprefix("\ufeff")
                line += block.count("\n")
                position = os.lseek(file.fileno(), 0, os.SEEK_CUR)
                progress(position - bytes_read)
                bytes_read = position


def _check_is_text(block: str, path: Path, first_line: int, encoding: str) -> None:
    if "\0" in block:
        raise UserError(
            f"{path} holds NUL characters, so it is not text in {encoding}. If it is an archive, or is compressed with "
            "something other than gzip, unpack it. If it is UTF-16 without a byte order mark, save it as UTF-8, or "
            "give a language run --config.text_encoding=utf-16-le or utf-16-be."
        )
    if found := _UNDECODED.search(block):
        line = first_line + block.count("\n", 0, found.start())
        raise UserError(
            f"{path} is not {encoding}: line {line} has the byte 0x{ord(found[0]) & 0xFF:02x}. Save it as UTF-8, "
            "or name its encoding, such as --config.text_encoding=cp1252."
        )
