"""A pretrained model's tokenizer."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tokenizers
import transformers

from ....errors import UserError
from ....workdir.files import checksum_of_files
from ..data.text import whole_words
from .folder import CONFIG_FILE, GENERATION_FILE, TOKENIZER_FILE, companion_files, read_json, read_json_if_present

_GPT2_END = "<|endoftext|>"


class PretrainedTokenizer:
    """transformers' tokenizer for a folder, and the tokens that start and end a text. `encode` adds no token."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        config, generation = read_json(folder / CONFIG_FILE), read_json_if_present(folder / GENERATION_FILE)
        is_gpt2 = config.get("model_type") == "gpt2"
        self.transformers = _load(folder, is_gpt2)
        self._backend = self.transformers.backend_tokenizer
        self._backend.no_padding()
        self._backend.no_truncation()
        self.vocab_size: int = max(self._backend.get_vocab().values()) + 1

        framed = self._backend.encode("a", add_special_tokens=True).ids
        self.start_ids: Sequence[int] = framed[: next((framed.index(first) for first in self.encode("a")), 0)]
        named = self._backend.token_to_id(self.transformers.eos_token or (_GPT2_END if is_gpt2 else ""))
        given = named, config.get("eos_token_id"), generation.get("eos_token_id")
        stops = [stop for ids in given for stop in (ids if isinstance(ids, list) else [ids])]
        self.stop_at([x for x in dict.fromkeys(stops) if type(x) is int and 0 <= x < self.vocab_size])

    def stop_at(self, ids: Sequence[int]) -> None:
        self.stop_ids: Sequence[int] = ids
        self.stop_texts: Sequence[str] = [self.decode([stop]) for stop in ids]

    @property
    def fingerprint(self) -> str:
        files = checksum_of_files([self.folder / CONFIG_FILE, *companion_files(self.folder)])
        return f"{files} {self.stop_ids} {transformers.__version__} {tokenizers.__version__}"

    @property
    def end_id(self) -> int:
        if not self.stop_ids:
            raise UserError(f"{self.folder} names no end token. Set eos_token in its tokenizer_config.json.")
        return self.stop_ids[0]

    @property
    def added_tokens(self) -> dict[int, tokenizers.AddedToken]:
        """The tokens that are matched whole, before any others, by their ids."""
        return self._backend.get_added_tokens_decoder()

    def encode(self, text: str) -> np.ndarray:
        pieces = [self._backend.encode_batch_fast([piece], add_special_tokens=False) for piece in whole_words([text])]
        return np.concatenate([np.array(encoding.ids, np.int32) for (encoding,) in pieces])

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(list(ids), skip_special_tokens=False)


def _load(folder: Path, is_gpt2: bool) -> transformers.TokenizersBackend:
    """Not `AutoTokenizer`, which rebuilds some tokenizers by their class's rules: SmolLM2's then joins digits."""
    has_older_files = is_gpt2 and (folder / "vocab.json").exists() and (folder / "merges.txt").exists()
    if (folder / TOKENIZER_FILE).exists():
        kind, source = transformers.TokenizersBackend, TOKENIZER_FILE
    elif has_older_files:
        kind, source = transformers.GPT2Tokenizer, "vocab.json and merges.txt"
    else:
        raise UserError(
            f"{folder} has no {TOKENIZER_FILE}. Copy it from the model that this one was trained from, or save the "
            "tokenizer again with transformers. For GPT-2, vocab.json and merges.txt will do."
        )
    try:
        return kind.from_pretrained(folder, local_files_only=True)
    except Exception as error:  # The tokenizers library raises plain Exceptions.
        raise UserError(
            f"The tokenizer in {folder} is damaged: {error}. Download {source} and tokenizer_config.json again."
        ) from error
