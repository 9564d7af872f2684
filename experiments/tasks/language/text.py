"""Finds a text data set and reads it."""

import gzip
import io
import unicodedata
import zlib
from pathlib import Path

from charset_normalizer.utils import identify_sig_or_bom

from ...data.download import download
from ...errors import Missing, UserError

TFDS_NAME = "tiny_shakespeare"
MAX_BYTES = 512 * 2**20

_GZIP_SIGNATURE = b"\x1f\x8b"
_ARCHIVE_SIGNATURES = (_GZIP_SIGNATURE, b"PK\x03\x04", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")


def load_text(dataset: str, encoding: str = "utf-8", *, gunzip: bool = False) -> str:
    """The text of a file, or of TFDS's `tiny_shakespeare`, the same however it was saved.

    A byte order mark overrides `encoding`. Line ends become `\\n`, and accents are composed (NFC).
    """
    path = _locate(dataset)
    text = _decode(_read(path, gunzip), encoding, path)
    if "\0" in text:
        raise UserError(
            f"{path} holds NUL characters, so it is not text in {encoding}. If it is UTF-16 without a byte order mark, "
            "pass --config.text_encoding=utf-16-le or utf-16-be."
        )
    if not text.strip():
        raise UserError(f"{path} holds no text. Pass a text file as --config.dataset=FILE.")
    return normalized(text)


def normalized(text: str) -> str:
    return unicodedata.normalize("NFC", _unix_line_ends(text))


def _locate(dataset: str) -> Path:
    path = Path(dataset).expanduser()
    if dataset == TFDS_NAME and not path.is_file():
        return download(TFDS_NAME, advice="Pass --config.dataset=FILE to train on a text file instead.")["input.txt"]
    if not path.is_file():
        kind, problem = (UserError, "is not a regular file") if path.exists() else (Missing, "does not exist")
        raise kind(f"The dataset {dataset!r} {problem}. Pass the path of one text file, or {TFDS_NAME}.")
    return path


def _read(path: Path, gunzip: bool) -> bytes:
    too_large = f"Text is held in memory, and the limit is {MAX_BYTES // 2**20} MiB: train on a part of it."
    try:
        size = path.stat().st_size
        if size > MAX_BYTES:
            raise UserError(f"{path} has {size:,} bytes. {too_large}")
        content = path.read_bytes()
        if gunzip and content.startswith(_GZIP_SIGNATURE):
            content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(MAX_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is a damaged gzip file: {error}. Copy or compress it again.") from error
    except OSError as error:
        raise UserError(f"Can't read {path}: {error.strerror}.") from error
    if len(content) > MAX_BYTES:
        raise UserError(f"{path} unpacks to more than {MAX_BYTES:,} bytes. {too_large}")
    if content.startswith(_ARCHIVE_SIGNATURES):
        raise UserError(f"{path} is compressed. Unpack it, or save it as plain text, and pass that file.")
    return content


def _decode(content: bytes, encoding: str, path: Path) -> str:
    encoding = identify_sig_or_bom(content)[0] or encoding
    try:
        return content.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = _unix_line_ends(error.object[: error.start].decode(error.encoding, "replace")).count("\n") + 1
        raise UserError(
            f"{path} is not {encoding}: line {line} has the byte 0x{error.object[error.start]:02x}. Save it as UTF-8, "
            "or name its encoding, such as --config.text_encoding=cp1252."
        ) from error


def _unix_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
