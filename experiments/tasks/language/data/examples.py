"""A record as the tokens that the model sees, with those that it learns marked."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..tokenizer import Tokenizer
from .records import Segment
from .resuming import Encode, ResumingEncoder, shared_length


class Example(NamedTuple):
    """Where `positions` step back, the tokens that they step back over are hidden from all that follows."""

    tokens: np.ndarray
    is_target: np.ndarray  # Whether each token counts in the loss. The first never does, as nothing precedes it.
    positions: np.ndarray | None = None  # None counts up from 0.


def started(tokens: np.ndarray, tokenizer: Tokenizer) -> np.ndarray:
    """The tokens after the tokenizer's start token, unless their text already had it."""
    start = np.array(tokenizer.start_ids, np.int32)
    return tokens if np.array_equal(tokens[: len(start)], start) else np.concatenate([start, tokens])


def example_of_segments(segments: Sequence[Segment], tokenizer: Tokenizer) -> Example:
    """Their text with one start token and one end token."""
    text, learned = "", []
    for segment in segments:
        if segment.is_learned:
            learned.append((len(text), len(text) + len(segment.text)))
        text += segment.text

    encode = ResumingEncoder(lambda text: started(tokenizer.encode(text), tokenizer))
    tokens = encode(text)
    if not text.rstrip().endswith(tuple(tokenizer.stop_texts)):
        tokens = np.append(tokens, np.int32(tokenizer.end_id))
    return Example(tokens, mark_targets(tokens, text, learned, encode))


def mark_targets(tokens: np.ndarray, text: str, spans: Iterable[tuple[int, int]], encode: Encode) -> np.ndarray:
    """Which tokens lie in the spans of `text`. One that straddles a span's edge counts as after that edge."""

    def tokens_before(place: int) -> int:
        if place == len(text):
            return len(tokens)
        return shared_length(encode(text[:place]), tokens) if place else 0

    is_target = np.zeros(len(tokens), bool)
    for start, end in spans:
        is_target[tokens_before(start) : tokens_before(end)] = True
    return is_target


def sharing_history(examples: Iterable[Example], longest: int) -> Iterator[Example]:
    """Joins examples that begin alike, up to `longest` tokens, so that the model reads their common start once.

    Each adds only the tokens from where it parts from the one before, at the positions that they had. Every target
    therefore follows exactly the tokens that it followed on its own.
    """
    parts: list[Example] = []
    previous, length = np.zeros(0, np.int32), 0
    for tokens, is_target, _ in examples:
        # A target is predicted from the token that stands before it in the row, so that one is always repeated.
        start = min(shared_length(previous, tokens), max(0, int(is_target.argmax()) - 1))
        if parts and length + len(tokens) - start > longest:
            yield _joined(parts)
            parts, length, start = [], 0, 0
        parts.append(Example(tokens[start:].copy(), is_target[start:].copy(), np.arange(start, len(tokens))))
        previous, length = tokens, length + len(tokens) - start
    yield _joined(parts)


def _joined(parts: list[Example]) -> Example:
    tokens, is_target, positions = map(np.concatenate, zip(*parts, strict=True))
    return Example(tokens, is_target, positions.astype(np.int32) if len(parts) > 1 else None)


def visible_until(positions: np.ndarray) -> np.ndarray:
    """For each token, the index of the first later one that can't see it."""
    ends = np.full(len(positions), len(positions), np.int32)
    for index in np.flatnonzero(np.diff(positions) <= 0) + 1:
        is_hidden = (positions[:index] >= positions[index]) & (ends[:index] > index)
        ends[:index][is_hidden] = index
    return ends
