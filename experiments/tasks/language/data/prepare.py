"""Makes a run's corpus: finds and tokenizes its data, holds a part out, and chooses the length of a row."""

import dataclasses
import math
from collections.abc import Sequence

from ml_collections import ConfigDict

from ....errors import UserError
from ....processes import say
from .corpus import Corpus, Rows, TextRows
from .dataset import Dataset
from .packing import PackedRows
from .reading import Encoder
from .sources import held_out_files, training_files
from .store import ArrayFile, ExampleStore, Facts

# Without a `sequence_length`: the length for running text, and the least for examples.
_USUAL_LENGTH = 128
_LENGTH_MULTIPLE = 64


def find_datasets(config: ConfigDict) -> list[Dataset]:
    """The training data, and after it any validation data that is not a part of it."""
    given = held_out_files(config.validation_dataset, "validation", "test") if config.validation_dataset else []
    train, validation = training_files(config.dataset, given)
    name = config.validation_dataset or config.dataset
    datasets = [Dataset(config.dataset, train, config)]
    return [*datasets, Dataset(name, validation, config)] if validation else datasets


def training_corpus(datasets: Sequence[Dataset], encoder: Encoder, max_length: int, config: ConfigDict) -> Corpus:
    fraction = config.validation_fraction if len(datasets) == 1 else 0
    parts = [_Tokenized(dataset, encoder, max_length, config.sequence_length, fraction) for dataset in datasets]
    length = config.sequence_length or fitting_length(max(part.longest for part in parts), max_length)
    train, validation = parts[0].split(length) if fraction else (part.whole(length) for part in parts)
    if isinstance(train, TextRows) and train.num_tokens <= length:
        raise UserError(
            f"The text's training part has {train.num_tokens} tokens, and one sequence takes {length + 1}. "
            "Use a longer text, a smaller sequence_length or another validation_fraction."
        )
    say(f"Data: {_describe(parts, train, validation)}")
    return _corpus(parts, train, validation)


def scoring_corpus(name: str, encoder: Encoder, max_length: int, config: ConfigDict) -> Corpus:
    dataset = Dataset(name, held_out_files(name, "test", "validation"), config)
    part = _Tokenized(dataset, encoder, max_length, config.sequence_length, validation_fraction=0)
    length = config.sequence_length or fitting_length(part.longest, max_length)
    return _corpus([part], None, part.whole(length))


def fitting_length(longest_example: int, max_length: int) -> int:
    rounded_up = math.ceil((longest_example - 1) / _LENGTH_MULTIPLE) * _LENGTH_MULTIPLE
    return min(max(rounded_up, _USUAL_LENGTH), max_length)


def within_a_row(encoder: Encoder, max_length: int, sequence_length: int | None) -> Encoder:
    """Only a user who sets `sequence_length` gets conversations cut."""
    longest = (sequence_length or max_length) + 1
    return dataclasses.replace(encoder, longest=longest, may_cut_prompts=sequence_length is not None)


class _Tokenized:
    """A data set's tokens, before the length of a row is known."""

    facts: Facts
    store: ExampleStore | None = None
    longest = 0

    def __init__(
        self, dataset: Dataset, encoder: Encoder, max_length: int, length: int | None, validation_fraction: float
    ) -> None:
        self._name, self._fraction = dataset.name, validation_fraction
        if dataset.is_text:
            self._folder, self.facts = dataset.text_tokens(encoder.tokenizer, validation_fraction)
            return
        # Most data fits in any row or is simply cut, so its tokens are kept for every length.
        self.store, self.facts = dataset.example_store(encoder)
        bounded = within_a_row(encoder, max_length, length)
        if self.facts["longest_shared" if bounded.may_cut_prompts else "longest_prompted"] > bounded.longest:
            self.store, self.facts = dataset.example_store(bounded)
        self.longest = int(self.store.lengths.max())
        for note in self.facts["notes"]:
            say(note)

    def whole(self, length: int) -> Rows:
        if self.store is None:
            return self._text("train", length)
        return PackedRows(self.store, range(len(self.store.lengths)), length)

    def split(self, length: int) -> tuple[Rows, Rows]:
        """The end of the data is held out."""
        if self.store is None:
            return self._text("train", length), self._text("validation", length)
        starts = self.store.record_starts()
        if len(starts) < 2:
            raise UserError(f"{self._name} has one example. Training needs at least two, as one is held out.")
        num_held_out = min(max(1, round(len(starts) * self._fraction)), len(starts) - 1)
        boundary, end = int(starts[-num_held_out]), len(self.store.lengths)
        return PackedRows(self.store, range(boundary), length), PackedRows(self.store, range(boundary, end), length)

    def _text(self, part: str, length: int) -> TextRows:
        rows = TextRows(ArrayFile(self._folder / part), length)
        if rows.num_tokens < 2:
            raise UserError(f"{self._name} is too short: a part of it has {rows.num_tokens} tokens. Use a longer text.")
        return rows


def _corpus(parts: Sequence[_Tokenized], train: Rows | None, validation: Rows) -> Corpus:
    return Corpus(
        train,
        validation,
        largest_id=max(part.facts["largest_id"] for part in parts),
        learned_ids=frozenset(parts[0].facts["learned_ids"]),
        has_conversations=parts[0].store is not None and parts[0].facts["has_conversations"],
        has_validation_files=len(parts) > 1,
    )


def _describe(parts: Sequence[_Tokenized], train: Rows, validation: Rows) -> str:
    tokens, targets = (sum(part.facts[name] for part in parts) for name in ("tokens", "targets"))
    sequences = f"{train.rows_per_epoch:,} training sequences of {train.sequence_length:,} tokens"
    packed = [rows for rows in (train, validation) if isinstance(rows, PackedRows)]
    if not packed:
        return f"{tokens:,} tokens. An epoch is {sequences}."
    num_examples = sum(len(rows.examples) for rows in packed)
    text = f"{num_examples:,} examples of {tokens:,} tokens, {targets:,} of them in the loss."
    if num_cut := sum(rows.num_cut for rows in packed):
        text += f" {num_cut:,} are longer than sequence_length, and are cut into pieces that don't see each other."
    return f"{text} An epoch is {sequences}."
