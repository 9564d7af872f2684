"""Tokens in training and validation rows: what the task asks of them, and how one long text is cut."""

import functools
import hashlib
from collections.abc import Iterator
from typing import Protocol

import numpy as np

from ...errors import UserError
from .tokenizer import Tokenizer

PROMPT_TOKENS = 16


class Rows(Protocol):
    """Batches for `loss.row_scores`."""

    def fingerprint(self) -> str: ...

    def largest_id(self) -> int: ...

    def default_prompt(self) -> np.ndarray:
        """The start of the held-out data."""

    def train_batch(self, step: int, batch_size: int, seed: int) -> dict[str, np.ndarray]: ...

    def validation_batches(self, batch_size: int, max_tokens: int) -> Iterator[dict[str, np.ndarray]]: ...


class Corpus:
    """The start of a text for training, and its end for validation.

    A row has `sequence_length + 1` tokens: the model reads all but the last and predicts all but the first.
    Neighbouring rows share one token, so each token is a target once. A `validation_fraction` of 1 is for
    scoring a text, which may then be shorter than a row.
    """

    def __init__(self, text: str, tokenizer: Tokenizer, *, sequence_length: int, validation_fraction: float) -> None:
        boundary = int(len(text) * (1 - validation_fraction))
        self.train = tokenizer.encode(text[:boundary])
        self.validation = tokenizer.encode(text[boundary:])
        parts = {"training": self.train, "validation": self.validation}
        if validation_fraction == 1:
            del parts["training"]
            sequence_length = max(1, min(sequence_length, len(self.validation) - 1))
        self.sequence_length = sequence_length
        for name, tokens in parts.items():
            if len(tokens) <= sequence_length:
                raise UserError(
                    f"The text's {name} part has {len(tokens)} tokens, and one sequence takes {sequence_length + 1}. "
                    "Use a longer text, a smaller sequence_length or another validation_fraction."
                )

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.train.data)
        digest.update(self.validation.data)
        return digest.hexdigest()

    def largest_id(self) -> int:
        return max(self.train.max(initial=0), self.validation.max())

    def default_prompt(self) -> np.ndarray:
        return self.validation[:PROMPT_TOKENS]

    def train_batch(self, step: int, batch_size: int, seed: int) -> dict[str, np.ndarray]:
        return {"tokens": self.train_rows(step, batch_size, seed)}

    def validation_batches(self, batch_size: int, max_tokens: int) -> Iterator[dict[str, np.ndarray]]:
        return ({"tokens": rows} for rows in self.validation_rows(batch_size, max_tokens))

    def train_rows(self, step: int, batch_size: int, seed: int) -> np.ndarray:
        """A step's rows. Each epoch cuts the text at a new offset."""
        rows_per_epoch = max(1, len(self.train) // self.sequence_length - 1)
        slack = len(self.train) - rows_per_epoch * self.sequence_length
        drawn = draw_rows(step, batch_size, seed, rows_per_epoch, slack)
        starts = [offset + row * self.sequence_length for offset, row in drawn]
        return self._rows(self.train, np.array(starts))

    def validation_rows(self, batch_size: int, max_tokens: int = 0) -> Iterator[np.ndarray]:
        """Every whole row, or if `max_tokens` isn't 0, about that many targets in rows spread evenly over them."""
        available = (len(self.validation) - 1) // self.sequence_length
        starts = spread_rows(available, self.sequence_length, max_tokens) * self.sequence_length
        for first in range(0, len(starts), batch_size):
            yield self._rows(self.validation, starts[first : first + batch_size])

    def _rows(self, tokens: np.ndarray, starts: np.ndarray) -> np.ndarray:
        return tokens[starts[:, None] + np.arange(self.sequence_length + 1)]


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
