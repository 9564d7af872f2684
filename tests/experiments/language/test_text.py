import codecs
import gzip
import lzma
import unicodedata
from pathlib import Path

import pytest

from scaled_training.experiments.errors import UserError
from scaled_training.experiments.tasks.language.data import text
from scaled_training.experiments.tasks.readers import files

TEXT = "Act I\n\n  Café, naïve — “so”.\n"


def load_text(path, encoding="utf-8"):
    return "".join(map(text.normalized, files.read_blocks(Path(path), encoding)))


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "play.txt"
        path.write_bytes(content)
        return str(path)

    return save


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
        TEXT.encode("utf-32"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        unicodedata.normalize("NFD", TEXT).encode(),
        gzip.compress(TEXT.encode("utf-16"), mtime=0),
    ],
    ids=["plain", "bom", "utf-16", "utf-16-be", "utf-32", "crlf", "cr", "decomposed", "gzip"],
)
def test_a_text_reads_the_same_however_it_was_saved(saved, content):
    assert load_text(saved(content)) == TEXT


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_an_unmarked_encoding_is_not_guessed_but_can_be_named(saved, encoding):
    path = saved(TEXT.encode(encoding))
    with pytest.raises(UserError, match="text_encoding"):
        load_text(path)
    assert load_text(path, encoding) == TEXT


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT.encode("cp1252"), "line 3 has the byte 0xe9"),
        ("ascii".encode("utf-16-le"), "NUL characters"),
        (lzma.compress(TEXT.encode()), "is compressed"),
        (gzip.compress(TEXT.encode(), mtime=0)[:-9], "damaged gzip"),
    ],
    ids=["cp1252", "unmarked", "xz", "cut"],
)
def test_what_is_not_text_is_refused_by_name(saved, content, message):
    with pytest.raises(UserError, match=f"play.txt.*{message}"):
        load_text(saved(content))


@pytest.mark.parametrize("whole", ["some words\nand more " * 20, "無空格\n" * 50, "x" * 200])
def test_a_long_text_comes_in_short_pieces_that_lose_nothing(saved, monkeypatch, whole):
    monkeypatch.setattr(files, "BLOCK_CHARACTERS", 10)
    monkeypatch.setattr(text, "PIECE_CHARACTERS", 10)
    pieces = list(text.whole_words(files.read_blocks(Path(saved(whole.encode())), "utf-8")))
    assert "".join(pieces) == whole
    assert max(map(len, pieces)) <= 40
