"""A language data set, from its file to rows of tokens."""

from typing import TYPE_CHECKING

import numpy as np
from ml_collections import ConfigDict

from ...errors import UserError
from ...training.devices import say
from .corpus import Corpus, Rows
from .json_lines import Conversation, blamed_on_line, load_dataset
from .packing import Example, PackedCorpus
from .tokenizer import Tokenizer

if TYPE_CHECKING:
    from .huggingface import Pretrained


class Dataset:
    """One text, or the documents and conversations of a JSON-lines file."""

    def __init__(self, name: str, config: ConfigDict) -> None:
        self._name, self._sequence_length = name, config.sequence_length
        content = load_dataset(name, config.text_encoding, config.text_field)
        self._text, self._records = (content, {}) if isinstance(content, str) else ("", content)
        self.has_conversations = any(isinstance(record, Conversation) for record in self._records.values())

    def text(self) -> str:
        """Every character that a character model must know."""
        return self._text or "".join(f"{record}\n" for record in self._records.values() if isinstance(record, str))

    def rows(self, tokenizer: Tokenizer, pretrained: "Pretrained | None", validation_fraction: float) -> Rows:
        """The end of the data is held out. With a `validation_fraction` of 1, all of it is."""
        if self._text:
            length = self._sequence_length
            return Corpus(self._text, tokenizer, sequence_length=length, validation_fraction=validation_fraction)
        lines = []
        for number, record in self._records.items():
            with blamed_on_line(self._name, number):
                lines.append(_examples(record, tokenizer, pretrained))
        boundary = 0
        if validation_fraction < 1:
            if len(lines) < 2:
                raise UserError(f"{self._name} has one example. Training needs at least two, as one is held out.")
            boundary = len(lines) - min(max(1, round(len(lines) * validation_fraction)), len(lines) - 1)
        train, validation = ([each for line in part for each in line] for part in (lines[:boundary], lines[boundary:]))
        corpus = PackedCorpus(train, validation, self._sequence_length)
        say(f"Data: {corpus}")
        return corpus


def _examples(record: str | Conversation, tokenizer: Tokenizer, pretrained: "Pretrained | None") -> list[Example]:
    if isinstance(record, str):
        tokens = np.array([*tokenizer.start_ids, *tokenizer.encode(record), tokenizer.end_id], np.int32)
        return [Example(tokens, np.ones(len(tokens), bool))]
    if pretrained is None:
        raise UserError("A character model has no chat template. Train on conversations with finetune_llama.")
    return pretrained.chat.examples(record)
