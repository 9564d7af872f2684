"""Prepares text for a tokenizer."""

import re
import unicodedata
from collections.abc import Iterable, Iterator

PIECE_CHARACTERS = 2**20

# A space that follows a word begins the next word, so cutting there changes no token.
_WORD_START = re.compile(r"(?<=\S) ")


def normalized(text: str) -> str:
    """Line ends become `\\n`, and accents are composed."""
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))


def whole_words(blocks: Iterable[str]) -> Iterator[str]:
    """The same text in pieces that can be tokenized one by one. Where it has no spaces, a line break has to do."""
    text = ""
    for block in blocks:
        text += block
        while word := _WORD_START.search(text, PIECE_CHARACTERS):
            yield text[: word.start()]
            text = text[word.start() :]
        if len(text) > 2 * PIECE_CHARACTERS:
            end = text.rfind("\n") + 1 or len(text)
            yield text[:end]
            text = text[end:]
    yield text
