"""One pass over a data set's records, each of which becomes examples or is refused by its place."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ml_collections import ConfigDict

from ....errors import UserError
from ...readers.files import Progress
from ..tokenizer import Tokenizer
from .examples import Example, example_of_segments, sharing_history
from .files import Kind, blamed_on, read_records
from .messages import Conversation, UnusableTemplate
from .records import Reader, Record

if TYPE_CHECKING:
    from ..huggingface.chat import ChatTemplate

_SHOWN_REFUSALS = 5
_SHOWN_FIELDS = 12


@dataclasses.dataclass(frozen=True)
class Encoder:
    """How records become examples."""

    tokenizer: Tokenizer
    chat: "ChatTemplate | None" = None
    shares_history: bool = True
    longest: int = sys.maxsize  # The tokens that fit in a row.
    may_cut_prompts: bool = True  # Whether a reply may lose its question, to fit in `longest`.

    def key(self) -> list[Any]:
        return [self.tokenizer.fingerprint, self.shares_history, self.longest, self.may_cut_prompts]

    def examples(self, record: Record) -> list[Example]:
        if not isinstance(record, Conversation):
            return [self._checked(example_of_segments(record, self.tokenizer))]
        if self.chat is None:
            raise UserError("A character model has no chat template. Train on conversations with finetune_llama.")
        examples = self.chat.examples(record)
        return list(map(self._checked, sharing_history(examples, self.longest) if self.shares_history else examples))

    def _checked(self, example: Example) -> Example:
        if not example.is_target[1:].any():
            raise UserError("It has no token to learn, as nothing precedes the first. Remove the record.")
        if len(example.tokens) > self.longest and not example.is_target.all() and not self.may_cut_prompts:
            raise UserError(
                f"It has {len(example.tokens):,} tokens, and the model has {self.longest - 1:,} positions, so a reply "
                "would be learned without its question. Shorten it, or set sequence_length to have it cut."
            )
        return example


class Reading:
    """One pass over a data set's records, and what it has to tell the user afterwards."""

    def __init__(self, name: str, kinds: dict[Path, Kind], config: ConfigDict) -> None:
        self._name, self._kinds, self._config = name, kinds, config
        self._reader = Reader(config.text_field, config.prompt_field)
        self._num_skipped = 0
        self._first_skipped: list[str] = []
        self.has_conversations = False

    def records(self, progress: Progress = int) -> Iterator[tuple[str, Record]]:
        for path, kind in self._kinds.items():
            for place, fields in read_records(path, kind, self._config.text_encoding, progress):
                if record := self._unless_skipped(place, functools.partial(self._reader.read, fields)):
                    yield place, record

    def examples(self, encoder: Encoder, progress: Progress = int) -> Iterator[list[Example]]:
        """The examples of each record."""
        is_empty = True
        for place, record in self.records(progress):
            if examples := self._unless_skipped(place, functools.partial(encoder.examples, record)):
                is_empty = False
                self.has_conversations |= isinstance(record, Conversation)
                yield examples
        if is_empty:
            advice = self._first_skipped[:1] or ["Is the text in another field? Set text_field to it."]
            raise UserError(f"Every record in {self._name} is blank or was skipped. {advice[0]}")

    def notes(self) -> list[str]:
        notes = []
        if unused := self._reader.unused_fields:
            notes.append(f"The model doesn't see these fields of {self._name}: {_listed(unused)}.")
        if others := self._reader.other_turn_fields:
            notes.append(
                f"The model doesn't see these fields of turns in {self._name}, unless its chat template prints them: "
                f"{_listed(others)}."
            )
        if self._num_skipped:
            heading = f"Skipped {self._num_skipped:,} of the records in {self._name}, starting with:"
            notes.append("\n  ".join([heading, *self._first_skipped]))
        return notes

    def _unless_skipped(self, place: str, use: Callable[[], Any]) -> Any:
        try:
            with blamed_on(place):
                return use()
        except UserError as error:
            if not self._config.skip_bad_records or isinstance(error.__cause__, UnusableTemplate):
                raise
            self._num_skipped += 1
            if len(self._first_skipped) < _SHOWN_REFUSALS:
                self._first_skipped.append(str(error))
            return None


def _listed(names: Collection[str]) -> str:
    more = f" and {len(names) - _SHOWN_FIELDS:,} more" if len(names) > _SHOWN_FIELDS else ""
    return ", ".join(list(names)[:_SHOWN_FIELDS]) + more
