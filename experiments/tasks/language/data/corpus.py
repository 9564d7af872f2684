"""Tokens in rows: what the task asks of them, and how running text is cut.

A row has `sequence_length + 1` tokens: the model reads all but the last and predicts all but the first.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from .store import ArrayFile

PROMPT_TOKENS = 16

Batch = dict[str, np.ndarray]  # As `loss.row_scores` takes it.


class Rows(Protocol):
    sequence_length: int

    @property
    def rows_per_epoch(self) -> int: ...

    def train_batch(self, step: int, batch_size: int, seed: int) -> Batch: ...

    def validation_batches(self, batch_size: int, max_tokens: int) -> Iterator[Batch]:
        """Every target once, or if `max_tokens` isn't 0, about that many in rows spread evenly over the data."""

    def default_prompt(self) -> np.ndarray:
        """The start of the data."""

    def add_to(self, digest: Any, is_training: bool) -> None: ...


@dataclasses.dataclass(frozen=True)
class Corpus:
    """A run's data."""

    train: Rows | None  # None where a model is only scored.
    validation: Rows
    largest_id: int
    learned_ids: frozenset[int]
    has_conversations: bool
    has_validation_files: bool = False  # Otherwise the end of the training data is held out.

    def fingerprint(self) -> str:
        """Of the training files, with any part of them that is held out."""
        digest = hashlib.sha256()
        if self.train:
            self.train.add_to(digest, is_training=True)
        if self.has_validation_files:
            digest.update(b"Nothing is held out.")
        else:
            self.validation.add_to(digest, is_training=False)
        return digest.hexdigest()

    def validation_fingerprint(self) -> str:
        digest = hashlib.sha256()
        self.validation.add_to(digest, is_training=False)
        return digest.hexdigest()


class TextRows:
    """Running text. Neighbouring rows share one token, so each token is a target once."""

    def __init__(self, file: ArrayFile, sequence_length: int) -> None:
        self._file = file
        self.num_tokens = file.num_bytes // 4
        self.sequence_length = sequence_length

    @property
    def rows_per_epoch(self) -> int:
        return max(1, self.num_tokens // self.sequence_length - 1)

    def train_batch(self, step: int, batch_size: int, seed: int) -> Batch:
        """Each epoch cuts the text at a new offset."""
        slack = self.num_tokens - self.rows_per_epoch * self.sequence_length
        drawn = draw_rows(step, batch_size, seed, self.rows_per_epoch, slack)
        return {"tokens": np.stack([self._row(offset + row * self.sequence_length) for offset, row in drawn])}

    def validation_batches(self, batch_size: int, max_tokens: int) -> Iterator[Batch]:
        length, num_targets = self.sequence_length, self.num_tokens - 1
        if 0 < max_tokens < num_targets and length <= num_targets:
            starts = spread_rows(num_targets // length, length, max_tokens) * length
        else:
            starts = np.arange(0, num_targets, length)
        counts = np.minimum(length, num_targets - starts)  # The last row may be partial.
        mean_count = counts.mean()
        for first in range(0, len(starts), batch_size):
            rows = slice(first, first + batch_size)
            weights = (np.arange(length) < counts[rows, None]) / mean_count
            yield {"tokens": np.stack(list(map(self._row, starts[rows]))), "weights": weights.astype(np.float32)}

    def default_prompt(self) -> np.ndarray:
        return self._file.read(np.int32, 0, 0, PROMPT_TOKENS)

    def add_to(self, digest: Any, is_training: bool) -> None:
        self._file.add_to(digest, 0, self._file.num_bytes)

    def _row(self, start: int) -> np.ndarray:
        width = self.sequence_length + 1
        tokens = self._file.read(np.int32, 0, start, start + width)
        return tokens if len(tokens) == width else np.pad(tokens, (0, width - len(tokens)), mode="edge")


def draw_rows(step: int, batch_size: int, seed: int, num_rows: int, slack: int = 1) -> Iterator[tuple[int, int]]:
    """A step's rows, each with its epoch's offset below `slack`. An epoch visits every row once, in a new order."""
    for position in range(step * batch_size, (step + 1) * batch_size):
        epoch, index = divmod(position, num_rows)
        offset, order = _shuffle(seed, epoch, num_rows, slack)
        yield offset, order[index]


def spread_rows(num_rows: int, sequence_length: int, max_tokens: int) -> np.ndarray:
    """All rows if `max_tokens` is 0, and otherwise evenly spaced ones with about that many tokens."""
    count = min(num_rows, max(1, max_tokens // sequence_length)) if max_tokens else num_rows
    return np.arange(count) * num_rows // count


@functools.lru_cache(maxsize=2)
def _shuffle(seed: int, epoch: int, num_rows: int, slack: int) -> tuple[int, np.ndarray]:
    rng = np.random.default_rng([seed, epoch])
    return int(rng.integers(slack)), rng.permutation(num_rows)
