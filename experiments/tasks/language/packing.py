"""Packs documents and conversations into training and validation rows."""

import bisect
import collections
import hashlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .corpus import PROMPT_TOKENS, draw_rows, spread_rows


class Example(NamedTuple):
    tokens: np.ndarray
    is_target: np.ndarray  # Whether each token counts in the loss. The first never does, as nothing precedes it.


class PackedCorpus:
    """Examples that share rows without seeing each other, so that each is scored as if it stood alone.

    An example that is longer than a row is cut into pieces, which share one token so that no target is lost.
    """

    def __init__(self, train: Sequence[Example], validation: Sequence[Example], sequence_length: int) -> None:
        self.sequence_length = sequence_length
        self._examples = [*train, *validation]
        self._num_training_examples = len(train)
        self._train, self._validation = (_pack(examples, sequence_length + 1) for examples in (train, validation))

    def __str__(self) -> str:
        tokens = sum(len(example.tokens) for example in self._examples)
        targets = sum(np.count_nonzero(example.is_target[1:]) for example in self._examples)
        long = sum(len(example.tokens) > self.sequence_length + 1 for example in self._examples)
        cut = f". {long:,} are longer than sequence_length, and are cut into pieces that don't see each other"
        return (
            f"{len(self._examples):,} examples of {tokens:,} tokens, {targets:,} of them in the loss, in "
            f"{len(self._train):,} training and {len(self._validation):,} validation sequences{cut if long else ''}."
        )

    def fingerprint(self) -> str:
        digest = hashlib.sha256(np.int64(self._num_training_examples).tobytes())
        for example in self._examples:
            digest.update(np.int64(len(example.tokens)).tobytes() + b"".join(map(np.ndarray.tobytes, example)))
        return digest.hexdigest()

    def largest_id(self) -> int:
        return max(example.tokens.max() for example in self._examples)

    def default_prompt(self) -> np.ndarray:
        """A conversation up to its first reply, or the start of a document."""
        tokens, is_target = self._examples[self._num_training_examples]
        return tokens[: int(is_target.argmax()) or min(PROMPT_TOKENS, len(tokens) - 1)]

    def train_batch(self, step: int, batch_size: int, seed: int) -> dict[str, np.ndarray]:
        rows = [self._train[row] for _, row in draw_rows(step, batch_size, seed, len(self._train))]
        return self._batch(rows, _mean_targets(rows))

    def validation_batches(self, batch_size: int, max_tokens: int) -> Iterator[dict[str, np.ndarray]]:
        rows = [self._validation[row] for row in spread_rows(len(self._validation), self.sequence_length, max_tokens)]
        mean_targets = _mean_targets(rows)
        return (
            self._batch(rows[first : first + batch_size], mean_targets) for first in range(0, len(rows), batch_size)
        )

    def _batch(self, rows: Sequence[Sequence[Example]], mean_targets: float) -> dict[str, np.ndarray]:
        """With these weights a mean over rows is a mean over targets, however the rows are then split up."""
        shape = len(rows), self.sequence_length + 1
        tokens, positions, weights = np.empty(shape, np.int32), np.zeros(shape, np.int32), np.zeros(shape, np.float32)
        for row, pieces in enumerate(rows):
            end = 0
            for piece in pieces:
                start, end = end, end + len(piece.tokens)
                tokens[row, start:end], positions[row, start:end] = piece.tokens, np.arange(end - start)
                weights[row, start + 1 : end] = piece.is_target[1:] / mean_targets
            tokens[row, end:] = tokens[row, end - 1]
        return {"tokens": tokens, "positions": positions[:, :-1], "weights": weights[:, 1:]}


def _mean_targets(rows: Sequence[Sequence[Example]]) -> float:
    return sum(int(piece.is_target[1:].sum()) for pieces in rows for piece in pieces) / len(rows)


def _pieces(example: Example, width: int) -> Iterator[Example]:
    """Cuts from the end, which keeps a reply with as much of its question as fits."""
    for end in range(len(example.tokens), 1, 1 - width):
        piece = Example(*(part[max(0, end - width) : end] for part in example))
        if piece.is_target[1:].any():
            yield piece


def _pack(examples: Sequence[Example], width: int) -> list[list[Example]]:
    """Longest first, each piece goes into the fullest row that has room for it."""
    pieces = [piece for example in examples for piece in _pieces(example, width)]
    rows: list[list[Example]] = []
    rows_by_room = collections.defaultdict[int, list[list[Example]]](list)
    rooms: list[int] = []  # sorted, and each has a row
    for piece in sorted(pieces, key=lambda piece: -len(piece.tokens)):
        index = bisect.bisect_left(rooms, len(piece.tokens))
        if index == len(rooms):
            rows.append([])
            room, row = width, rows[-1]
        else:
            room, row = rooms[index], rows_by_room[rooms[index]].pop()
            if not rows_by_room[room]:
                del rooms[index]
        row.append(piece)
        room -= len(piece.tokens)
        if not rows_by_room[room]:
            bisect.insort(rooms, room)
        rows_by_room[room].append(row)
    return rows
