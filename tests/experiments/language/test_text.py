import codecs
import gzip
import unicodedata

import pytest

from scaled_training.experiments.errors import UserError
from scaled_training.experiments.tasks.language import text
from scaled_training.experiments.tasks.language.text import load_text

TEXT = "Act I\n\n  Café, naïve — “so”.\n"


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
    ],
    ids=["plain", "bom", "utf-16", "utf-16-be", "utf-32", "crlf", "cr", "decomposed"],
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
        (gzip.compress(TEXT.encode(), mtime=0), "is compressed"),
        (b" \r\n", "holds no text"),
    ],
    ids=["cp1252", "unmarked", "gzip", "blank"],
)
def test_what_is_not_text_is_refused_by_name(saved, content, message):
    with pytest.raises(UserError, match=f"play.txt.*{message}"):
        load_text(saved(content))


def test_a_file_past_the_limit_is_refused(saved):
    path = saved(b"")
    with open(path, "wb") as file:
        file.truncate(text.MAX_BYTES + 1)
    with pytest.raises(UserError, match="limit is 512 MiB"):
        load_text(path)


def test_a_missing_file_and_a_folder_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"does not exist.*tiny_shakespeare"):
        load_text(str(tmp_path / "absent.txt"))
    with pytest.raises(UserError, match="not a regular file"):
        load_text(str(tmp_path))


def test_tiny_shakespeare_is_the_file_that_tfds_registers(saved, monkeypatch):
    files = {"tiny_shakespeare": {"input.txt": text.Path(saved(TEXT.encode()))}}
    monkeypatch.setattr(text, "download", lambda name, advice: files[name])
    assert load_text("tiny_shakespeare") == TEXT
