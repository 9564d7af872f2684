"""The files of a language data set, read as running text or as records, and tokenized once."""

import collections
import functools
import itertools
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from ....errors import UserError
from ....processes import is_primary
from ....workdir.files import checksum
from ...readers.files import Progress, read_blocks
from ..tokenizer import Tokenizer
from .examples import Example
from .files import Kind, blamed_on, kind_of
from .messages import Conversation
from .reading import Encoder, Reading
from .store import ExampleStore, Facts, cached
from .text import normalized, whole_words

_READING_FIELDS = ("text_encoding", "text_field", "prompt_field", "skip_bad_records")


class Dataset:
    """Files that are all running text, or that all hold records."""

    def __init__(self, name: str, paths: list[Path], config: ConfigDict) -> None:
        self.name, self._config = name, config
        self._kinds = {path: kind_of(path, config.text_encoding) for path in paths}
        blank = [path for path, kind in self._kinds.items() if kind is Kind.TEXT and self._is_blank(path)]
        if len(blank) == len(paths):
            raise UserError(f"{name} holds no text. Pass a file of text or of records as --config.dataset=FILE.")
        self._kinds = {path: kind for path, kind in self._kinds.items() if path not in blank}
        texts = [path for path, kind in self._kinds.items() if kind is Kind.TEXT]
        tables = [path for path, kind in self._kinds.items() if kind is not Kind.TEXT]
        if texts and tables:
            raise UserError(
                f"In {name}, {texts[0]} is running text, and {tables[0]} holds records. "
                "Choose one kind with a pattern in quotes, such as 'FOLDER/*.jsonl'."
            )
        self.is_text = bool(texts)

    def characters(self) -> str:
        """Every character that a character model must know."""

        def find(folder: Path) -> Facts:
            found = set[str]()
            for text in self._texts():
                found.update(text)
            return {"characters": "".join(sorted(found))}

        return cached(["characters", self._key], find)[1]["characters"]

    def text_tokens(self, tokenizer: Tokenizer, validation_fraction: float) -> tuple[Path, Facts]:
        """A folder with the files `train` and `validation`. The second has the end of the text."""

        def write(folder: Path) -> Facts:
            num_characters = sum(len(block) for _, block in self._blocks()) if validation_fraction else 0
            boundary = int(num_characters * (1 - validation_fraction)) if validation_fraction else sys.maxsize
            tally = _Tally(tokenizer)
            with (
                (folder / "train").open("wb") as train,
                (folder / "validation").open("wb") as validation,
                self._progress_bar() as bar,
            ):
                for is_held_out, tokens in self.text_pieces(tokenizer, boundary, bar.update):
                    (validation if is_held_out else train).write(tokens.tobytes())
                    tally.add(Example(tokens, np.ones(len(tokens), bool)))
            return tally.facts()

        return cached(["text", self._key, tokenizer.fingerprint, validation_fraction], write)

    def text_pieces(
        self, tokenizer: Tokenizer, boundary: int = sys.maxsize, progress: Progress = int
    ) -> Iterator[tuple[bool, np.ndarray]]:
        """Tokens, with whether they lie past the character `boundary`. The end token stands between two files."""
        previous = None
        blocks = _split_at(boundary, self._blocks(progress))
        for (path, is_past), group in itertools.groupby(blocks, key=lambda block: block[:2]):
            if previous not in (None, path):
                yield is_past, np.array([tokenizer.end_id], np.int32)
            previous = path
            for piece in whole_words(text for *_, text in group):
                with blamed_on(str(path)):
                    tokens = tokenizer.encode(piece)
                yield is_past, tokens

    def example_store(self, encoder: Encoder) -> tuple[ExampleStore, Facts]:
        def write(folder: Path) -> Facts:
            reading, tally = self.reading(), _Tally(encoder.tokenizer)
            with self._progress_bar() as bar:
                ExampleStore.write(folder, map(tally.add_all, reading.examples(encoder, bar.update)))
            return tally.facts() | {"notes": reading.notes(), "has_conversations": reading.has_conversations}

        folder, facts = cached(["examples", self._key, encoder.key()], write)
        return ExampleStore(folder), facts

    def reading(self) -> Reading:
        return Reading(self.name, self._kinds, self._config)

    @functools.cached_property
    def _key(self) -> list[Any]:
        files = [[str(path), checksum(path)] for path in self._kinds]  # A message may name the path.
        return [files, [self._config[field] for field in _READING_FIELDS]]

    def _is_blank(self, path: Path) -> bool:
        return not any(block.strip() for block in read_blocks(path, self._config.text_encoding))

    def _blocks(self, progress: Progress = int) -> Iterator[tuple[Path, str]]:
        for path in self._kinds:
            for block in read_blocks(path, self._config.text_encoding, progress):
                yield path, normalized(block)

    def _texts(self) -> Iterator[str]:
        if not self.is_text or len(self._kinds) > 1:
            yield "\n"  # It ends a document.
        if self.is_text:
            yield from (block for _, block in self._blocks())
            return
        for _, record in self.reading().records():
            if not isinstance(record, Conversation):
                yield from (segment.text for segment in record)

    def _progress_bar(self) -> tqdm:
        total = sum(path.stat().st_size for path in self._kinds)
        interval = 0.5 if sys.stderr.isatty() else 30
        return tqdm(
            desc="Tokenizing", total=total, unit="B", unit_scale=True, mininterval=interval, disable=not is_primary()
        )


class _Tally:
    """What a run needs to know about its tokens, gathered while they are written."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._is_learned = np.zeros(tokenizer.vocab_size, bool)
        self._counts = collections.Counter[str]()

    def add_all(self, examples: list[Example]) -> list[Example]:
        for example in examples:
            self.add(example)
        return examples

    def add(self, example: Example) -> None:
        tokens, is_target, positions = example
        targets, counts = tokens[1:][is_target[1:]], self._counts
        self._is_learned[targets] = True
        counts["tokens"] += len(tokens)
        counts["targets"] += len(targets)
        counts["largest_id"] = max(counts["largest_id"], int(tokens.max(initial=0)))
        counts["longest_prompted"] = max(counts["longest_prompted"], 0 if is_target.all() else len(tokens))
        counts["longest_shared"] = max(counts["longest_shared"], 0 if positions is None else len(tokens))

    def facts(self) -> Facts:
        return {**self._counts, "learned_ids": np.flatnonzero(self._is_learned).tolist()}


def _split_at(boundary: int, blocks: Iterable[tuple[Path, str]]) -> Iterator[tuple[Path, bool, str]]:
    """Each block, or each of its two parts, with whether it lies past the character `boundary`."""
    for path, block in blocks:
        before, after = block[: max(0, boundary)], block[max(0, boundary) :]
        boundary -= len(block)
        if before:
            yield path, False, before
        if after:
            yield path, True, after
