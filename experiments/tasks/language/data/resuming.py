"""Tokenizes texts that begin alike, such as a conversation up to each of its turns, without reading the start again."""

from collections.abc import Callable

import numpy as np

Encode = Callable[[str], np.ndarray]

_CONTEXT_CHARACTERS = 256  # Tokenizing from the middle of a text finds the text's own tokens well within this many.
_OVERLAP_TOKENS = 8


class ResumingEncoder:
    """Gives what `encode` gives. Where a text begins as the previous one did, it encodes only the ends of the two."""

    def __init__(self, encode: Encode) -> None:
        self._encode = encode
        self._text, self._tokens = "", np.zeros(0, np.int32)

    def __call__(self, text: str) -> np.ndarray:
        tokens = self._spliced(text)
        self._text, self._tokens = text, self._encode(text) if tokens is None else tokens
        return self._tokens

    def _spliced(self, text: str) -> np.ndarray | None:
        shared, step = min(len(text), len(self._text)), _CONTEXT_CHARACTERS
        while not text.startswith(self._text[:shared]):
            shared, step = max(0, shared - step), 2 * step
        start = shared - _CONTEXT_CHARACTERS
        if start <= len(self._text) / 2:  # It would save nothing.
            return None
        old, new = self._encode(self._text[start:]), self._encode(text[start:])
        same = shared_length(old, new)
        overlap = old[same - _OVERLAP_TOKENS :]
        if same < 2 * _OVERLAP_TOKENS or not np.array_equal(overlap, self._tokens[-len(overlap) :]):
            return None
        return np.concatenate([self._tokens[: len(self._tokens) - (len(old) - same)], new[same:]])


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
