"""Packs documents and conversations into rows."""

import array
import bisect
import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from .corpus import PROMPT_TOKENS, Batch, draw_rows, spread_rows
from .examples import Example, visible_until
from .store import ExampleStore


class PackedRows:
    """Examples that share rows without seeing each other, so that each is scored as if it stood alone.

    An example that is longer than a row is cut into pieces, which share one token so that no target is lost.
    Memory holds only where each piece lies: the tokens stay in the store.
    """

    def __init__(self, store: ExampleStore, examples: range, sequence_length: int) -> None:
        self._store, self.examples, self.sequence_length = store, examples, sequence_length
        width = sequence_length + 1
        pieces = _pieces(store, examples, width)
        pieces = pieces[np.argsort(-np.minimum(pieces[:, 1], width), kind="stable")]
        rows = _best_fit(np.minimum(pieces[:, 1], width), width)
        self._pieces = pieces[np.argsort(rows, kind="stable")]
        self._row_starts = np.concatenate([[0], np.bincount(rows).cumsum()])

    @property
    def rows_per_epoch(self) -> int:
        return len(self._row_starts) - 1

    @property
    def num_cut(self) -> int:
        lengths = self._store.lengths[self.examples.start : self.examples.stop]
        return int(np.count_nonzero(lengths > self.sequence_length + 1))

    def train_batch(self, step: int, batch_size: int, seed: int) -> Batch:
        rows = [self._row(row) for _, row in draw_rows(step, batch_size, seed, self.rows_per_epoch)]
        return self._batch(rows, _count_targets(rows) / len(rows))

    def validation_batches(self, batch_size: int, max_tokens: int) -> Iterator[Batch]:
        chosen = spread_rows(self.rows_per_epoch, self.sequence_length, max_tokens)
        mean_targets = _count_targets(map(self._row, chosen)) / len(chosen)
        for first in range(0, len(chosen), batch_size):
            yield self._batch(list(map(self._row, chosen[first : first + batch_size])), mean_targets)

    def default_prompt(self) -> np.ndarray:
        """A conversation up to its first reply, or the start of a document."""
        tokens, is_target, _ = self._store.read(self.examples.start, 0, self._store.lengths[self.examples.start])
        return tokens[: int(is_target.argmax()) or min(PROMPT_TOKENS, len(tokens) - 1)]

    def add_to(self, digest: Any, is_training: bool) -> None:
        if is_training:  # The same examples, split elsewhere, are other data.
            digest.update(np.int64(len(self.examples)).tobytes())
        self._store.add_to(digest, self.examples)

    def _row(self, row: int) -> list[Example]:
        pieces = self._pieces[self._row_starts[row] : self._row_starts[row + 1]].tolist()
        return [self._store.read(example, max(0, end - self.sequence_length - 1), end) for example, end in pieces]

    def _batch(self, rows: Sequence[Sequence[Example]], mean_targets: float) -> Batch:
        """With these weights a mean over rows is a mean over targets, however the rows are then split up."""
        shape = len(rows), self.sequence_length + 1
        tokens, positions, weights = np.empty(shape, np.int32), np.zeros(shape, np.int32), np.zeros(shape, np.float32)
        ends = np.tile(np.arange(1, shape[1] + 1, dtype=np.int32), (len(rows), 1))  # Padding sees only itself.
        for row, pieces in enumerate(rows):
            end = 0
            for piece in pieces:
                start, end = end, end + len(piece.tokens)
                tokens[row, start:end] = piece.tokens
                positions[row, start:end] = positions_alone(piece)
                ends[row, start:end] = start + visible_until(positions[row, start:end])
                weights[row, start + 1 : end] = piece.is_target[1:] / mean_targets
            tokens[row, end:] = tokens[row, end - 1]
        return {"tokens": tokens, "positions": positions[:, :-1], "ends": ends[:, :-1], "weights": weights[:, 1:]}


def positions_alone(piece: Example) -> np.ndarray:
    """The positions of an example's piece, counted without what was cut off before it."""
    if piece.positions is None:
        return np.arange(len(piece.tokens))
    return piece.positions - np.minimum.accumulate(piece.positions)


def piece_ends(is_target: np.ndarray, width: int) -> Iterator[int]:
    """Cuts from the end, which keeps a reply with as much of its question as fits. A piece has something to learn."""
    for end in range(len(is_target), 1, 1 - width):
        if is_target[max(0, end - width) + 1 : end].any():
            yield end


def _count_targets(rows: Iterable[Sequence[Example]]) -> int:
    return sum(int(piece.is_target[1:].sum()) for pieces in rows for piece in pieces)


def _pieces(store: ExampleStore, examples: range, width: int) -> np.ndarray:
    """A line for each piece: the index of its example, and where it ends in that."""
    pieces = array.array("i")
    for index in examples:
        length = int(store.lengths[index])
        for end in [length] if length <= width else piece_ends(store.read(index, 0, length).is_target, width):
            pieces.extend((index, end))
    return np.frombuffer(pieces, np.int32).reshape(-1, 2)


def _best_fit(lengths: np.ndarray, width: int) -> np.ndarray:
    """The row of each piece. In turn, each goes into the fullest row that has room for it."""
    rows, num_rows = array.array("i"), 0
    rows_by_room = collections.defaultdict[int, "array.array[int]"](lambda: array.array("i"))
    rooms: list[int] = []  # sorted, and each has a row
    for length in map(int, lengths):
        index = bisect.bisect_left(rooms, length)
        if index == len(rooms):
            room, row = width, num_rows
            num_rows += 1
        else:
            room, row = rooms[index], rows_by_room[rooms[index]].pop()
            if not rows_by_room[room]:
                del rooms[index]
        rows.append(row)
        room -= length
        if not rows_by_room[room]:
            bisect.insort(rooms, room)
        rows_by_room[room].append(row)
    return np.frombuffer(rows, np.int32)
