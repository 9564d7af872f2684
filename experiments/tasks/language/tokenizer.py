"""What the task asks of a tokenizer, and one that gives each character an id."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol, Self

import numpy as np

from ...errors import UserError
from ...workdir.files import write_json

VOCABULARY_FILE = "vocabulary.json"


class Tokenizer(Protocol):
    start_ids: Sequence[int]  # What comes before a document or a prompt.
    stop_ids: Sequence[int]  # What ends a continuation,
    stop_texts: Sequence[str]  # and how each of those is spelled.

    @property
    def fingerprint(self) -> str:
        """It differs between any two tokenizers that may give different tokens."""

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
    stop_texts: Sequence[str] = ()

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
    def fingerprint(self) -> str:
        return self.characters

    @property
    def vocab_size(self) -> int:
        return len(self.characters)

    @property
    def end_id(self) -> int:
        return int(self.encode("\n")[0])

    def encode(self, text: str) -> np.ndarray:
        if unknown := sorted(set(text).difference(self.characters)):
            raise UserError(f"The model's vocabulary lacks the characters {''.join(unknown[:20])!r}. Remove them.")
        return np.searchsorted(code_points(self.characters), code_points(text)).astype(np.int32)

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(self.characters[index] for index in ids)


def code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")
