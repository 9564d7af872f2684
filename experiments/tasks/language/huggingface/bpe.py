"""A pretrained model's tokenizer."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from ....errors import UserError
from ..tokenizer import PIECE_LENGTH
from .folder import CONFIG_FILE, read_json, read_json_if_present

# How GPT-2 cuts text into words. tokenizer.json states this; the older vocab.json and merges.txt imply it.
_WORD_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_END_OF_TEXT = "<|endoftext|>"
# A space that follows a word begins the next word, so cutting there changes no token.
_WORD_START = re.compile(r"(?<=\S) ")


class PretrainedTokenizer:
    """Reads tokenizer.json, or else GPT-2's vocab.json and merges.txt. `encode` adds no token and drops none."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        config, generation = read_json(folder / CONFIG_FILE), read_json_if_present(folder / "generation_config.json")
        self.settings = read_json_if_present(folder / "special_tokens_map.json")
        self.settings |= read_json_if_present(folder / "tokenizer_config.json")
        self.special_tokens = {
            name: text for name, token in self.settings.items() if name.endswith("_token") and (text := _text(token))
        }
        is_gpt2 = config.get("model_type") == "gpt2"
        try:
            self._compiled = _read(folder, is_gpt2).compile()
        except (OSError, ValueError, TypeError) as error:
            raise UserError(f"The tokenizer in {folder} is damaged: {error}. Download it again.") from error
        framed = list(self._compiled.encode("a", add_special_tokens=True, padding=None, truncation=None).ids)
        self.start_ids: Sequence[int] = framed[: next((framed.index(first) for first in self.encode("a")), 0)]
        named = self.special_tokens.get("eos_token", _END_OF_TEXT if is_gpt2 else "")
        given = self._compiled.token_to_id(named), config.get("eos_token_id"), generation.get("eos_token_id")
        stops = [stop for ids in given for stop in (ids if isinstance(ids, list) else [ids])]
        self.stop_ids: Sequence[int] = [x for x in dict.fromkeys(stops) if type(x) is int and 0 <= x < self.vocab_size]

    @property
    def vocab_size(self) -> int:
        return self._compiled.get_vocab_size()

    @property
    def end_id(self) -> int:
        if not self.stop_ids:
            raise UserError(f"{self._folder} names no end token. Set eos_token in its tokenizer_config.json.")
        return self.stop_ids[0]

    def encode(self, text: str) -> np.ndarray:
        encodings = (
            self._compiled.encode(piece, add_special_tokens=False, padding=None, truncation=None)
            for piece in _pieces(text)
        )
        return np.concatenate([np.array(encoding.ids, np.int32) for encoding in encodings])

    def decode(self, ids: Sequence[int]) -> str:
        return self._compiled.decode(ids, skip_special_tokens=False)


def _text(token: Any) -> str | None:
    """Files give a special token as its text, or as an object that has it."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _read(folder: Path, is_gpt2: bool) -> tokenizers.Tokenizer:
    if (folder / "tokenizer.json").exists():
        return tokenizers.Tokenizer.from_str(json.dumps(read_json(folder / "tokenizer.json")))
    if not (is_gpt2 and (folder / "vocab.json").exists() and (folder / "merges.txt").exists()):
        raise UserError(
            f"{folder} has no tokenizer.json. Copy it from the model that this one was trained from, or save the "
            "tokenizer again with transformers. For GPT-2, vocab.json and merges.txt will do."
        )
    vocabulary = read_json(folder / "vocab.json")
    lines = (folder / "merges.txt").read_text(encoding="utf-8-sig").splitlines()
    pairs = [line.split() for line in lines if line.strip() and not line.startswith("#version")]
    merges = [(left, right) for left, right in pairs]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_level=True))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(_WORD_PATTERN))
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    if _END_OF_TEXT in vocabulary:
        tokenizer.add_special_tokens([_END_OF_TEXT])
    if (folder / "added_tokens.json").exists():
        added = read_json(folder / "added_tokens.json")
        tokenizer.add_tokens(sorted(added, key=added.__getitem__))
    return tokenizer


def _pieces(text: str) -> Iterator[str]:
    start = 0
    while cut := _WORD_START.search(text, start + PIECE_LENGTH):
        yield text[start : cut.start()]
        start = cut.start()
    yield text[start:]
