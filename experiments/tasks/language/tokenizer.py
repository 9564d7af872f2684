"""What the task asks of a tokenizer, and one that gives each character an id."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol, Self

import numpy as np

from ...errors import UserError
from ...workdir.files import write_json

PIECE_LENGTH = 2**20  # Long texts are encoded piece by piece, which bounds the temporary memory.
VOCABULARY_FILE = "vocabulary.json"


class Tokenizer(Protocol):
    start_ids: Sequence[int]  # What comes before a document or a prompt.
    stop_ids: Sequence[int]  # What ends a continuation.

    @property
    def vocab_size(self) -> int: ...

    @property
    def end_id(self) -> int:
        """What follows a document."""

    def encode(self, text: str) -> np.ndarray:
        """A vector of int32 ids."""

    def decode(self, ids: Sequence[int]) -> str: ...


class CharacterTokenizer:
    """Numbers the distinct characters of a text in code point order. A line break ends a document."""

    start_ids: Sequence[int] = ()
    stop_ids: Sequence[int] = ()

    def __init__(self, text: str) -> None:
        self.characters = "".join(sorted(set(text)))

    @classmethod
    def load(cls, folder: Path) -> Self:
        path = folder / VOCABULARY_FILE
        try:
            return cls(json.loads(path.read_bytes())["characters"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"Can't read {path}: {error}. Is {folder} the workdir of a character model?") from error

    def save(self, folder: Path) -> None:
        write_json(folder / VOCABULARY_FILE, {"format_version": 1, "characters": self.characters})

    @property
    def vocab_size(self) -> int:
        return len(self.characters)

    @property
    def end_id(self) -> int:
        return int(self.encode("\n")[0])

    def encode(self, text: str) -> np.ndarray:
        if unknown := sorted(set(text).difference(self.characters)):
            raise UserError(f"The model's vocabulary lacks the characters {''.join(unknown[:20])!r}. Remove them.")
        known = _code_points(self.characters)
        ids = np.empty(len(text), np.int32)
        for start in range(0, len(text), PIECE_LENGTH):
            piece = slice(start, start + PIECE_LENGTH)
            ids[piece] = np.searchsorted(known, _code_points(text[piece]))
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(self.characters[index] for index in ids)


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")
