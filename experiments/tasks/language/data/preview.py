"""Shows examples as the model sees them. It reads no further into the data than it shows."""

import itertools
from collections.abc import Iterator

import numpy as np

from ....processes import say
from ..tokenizer import Tokenizer
from .dataset import Dataset
from .examples import Example, visible_until
from .packing import piece_ends, positions_alone
from .prepare import fitting_length, within_a_row
from .reading import Encoder

_CONTEXT_TOKENS = 16  # Decoding from before a word keeps its leading space.


def preview(dataset: Dataset, encoder: Encoder, max_length: int, sequence_length: int | None, count: int) -> str:
    reading = dataset.reading()
    if dataset.is_text:
        rows = _text_rows(dataset, encoder.tokenizer, sequence_length or fitting_length(0, max_length))
        examples: Iterator[list[Example]] = ([row] for row in rows)
    else:
        encoder = within_a_row(encoder, max_length, sequence_length)
        examples = (_pieces(each, encoder.longest) for record in reading.examples(encoder) for each in record)
    lines = []
    for number, pieces in enumerate(itertools.islice(examples, count), 1):
        for index, piece in enumerate(pieces, 1):
            part = f", piece {index} of {len(pieces)}" if len(pieces) > 1 else ""
            lines += [f"--- Example {number}{part}: {len(piece.tokens):,} tokens", shown(piece, encoder.tokenizer)]
    for note in reading.notes():
        say(note)
    return "\n".join(lines)


def shown(example: Example, tokenizer: Tokenizer) -> str:
    """What is learned stands between « and ». What later tokens don't see stands between ⟦ and ⟧."""
    is_learned = np.concatenate([[False], example.is_target[1:]])
    is_aside = visible_until(positions_alone(example)) < len(example.tokens)
    edges = np.flatnonzero(np.diff(is_learned) | np.diff(is_aside)) + 1

    def decoded(start: int, end: int) -> str:
        """A character that an edge splits goes after it."""
        text = tokenizer.decode(example.tokens[start:end].tolist())
        return text.rstrip("\ufffd") if end < len(example.tokens) else text

    text = ""
    for start, end in itertools.pairwise([0, *edges, len(example.tokens)]):
        context = max(0, start - _CONTEXT_TOKENS)
        run = decoded(context, end)[len(decoded(context, start)) :]
        run = f"«{run}»" if is_learned[start] else run
        text += f"⟦{run}⟧" if is_aside[start] else run
    return text.replace("⟧⟦", "")


def _pieces(example: Example, width: int) -> list[Example]:
    pieces = []
    for end in sorted(piece_ends(example.is_target, width)):
        part = slice(max(0, end - width), end)
        positions = None if example.positions is None else example.positions[part]
        pieces.append(Example(example.tokens[part], example.is_target[part], positions))
    return pieces


def _text_rows(dataset: Dataset, tokenizer: Tokenizer, length: int) -> Iterator[Example]:
    tokens = np.zeros(0, np.int32)
    for _, more in dataset.text_pieces(tokenizer):
        tokens = np.concatenate([tokens, more])
        while len(tokens) > length:
            yield Example(tokens[: length + 1], np.ones(length + 1, bool))
            tokens = tokens[length:]
    if len(tokens) > 1:
        yield Example(tokens, np.ones(len(tokens), bool))
