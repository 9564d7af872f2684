"""Finds a model's folder, on disk or on the Hub, and reads its JSON files."""

import glob
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
import huggingface_hub.errors

from ....errors import Missing, UserError

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
SHARD_INDEX_FILE = "model.safetensors.index.json"
TEMPLATE_FILE = "chat_template.jinja"
TOKENIZER_FILE = "tokenizer.json"
GENERATION_FILE = "generation_config.json"
NAMED_TEMPLATES = "additional_chat_templates/*.jinja"  # Such as `tool_use`.
# What an exported model takes over unchanged, with those.
COMPANION_FILES = (
    "added_tokens.json",
    TEMPLATE_FILE,
    GENERATION_FILE,
    "merges.txt",
    "special_tokens_map.json",
    TOKENIZER_FILE,
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)


def locate(name: str, check_config: Callable[[dict[str, Any], str], object], *, with_weights: bool) -> Path:
    """The folder called `name` if there is one, and otherwise the Hub's model of that name, downloaded once.

    `check_config` can refuse a model before its weights are downloaded.
    """
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise UserError(f"pretrained={name!r} is a file. Pass the folder that holds {CONFIG_FILE} and {WEIGHTS_FILE}.")
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise Missing(f"The folder {name} does not exist. Set pretrained to a folder or to a Hugging Face name.")
    check_config(read_json(_download(name, [CONFIG_FILE]) / CONFIG_FILE), name)
    patterns = [CONFIG_FILE, *COMPANION_FILES, NAMED_TEMPLATES]
    if not with_weights:
        return _download(name, patterns)
    folder = _download(name, [*patterns, WEIGHTS_FILE, SHARD_INDEX_FILE])
    return _download(name, [*patterns, *(glob.escape(path.name) for path in weight_files(folder))])


def companion_files(folder: Path) -> list[Path]:
    return [path for pattern in (*COMPANION_FILES, NAMED_TEMPLATES) for path in sorted(folder.glob(pattern))]


def weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS_FILE).exists():
        return [folder / WEIGHTS_FILE]
    index = folder / SHARD_INDEX_FILE
    if not index.exists():
        raise UserError(
            f"{folder} has no {WEIGHTS_FILE}. Pickled weights (pytorch_model.bin) are never read: "
            "save the model again with transformers' save_pretrained, which writes safetensors."
        )
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(s, str) and Path(s).name == s for s in shards.values()):
        raise UserError(f"The weight_map in {index} must map tensors to files in the same folder. Download it again.")
    return [folder / shard for shard in sorted(set(shards.values()))]


def _download(name: str, patterns: list[str]) -> Path:
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # The client passes on its HTTP library's errors, which share no base with its own.
        raise Missing(_explain(name, error)) from error


def _explain(name: str, error: BaseException) -> str:
    """The client may wrap the server's answer in an error about its cache, so every cause is read."""
    causes = [error]
    while causes[-1].__cause__:
        causes.append(causes[-1].__cause__)
    lines = [line.strip() for cause in reversed(causes) for line in (str(cause) or repr(cause)).splitlines()]
    details = "".join(f"  {line}\n" for line in dict.fromkeys(lines) if line)
    if any(isinstance(cause, huggingface_hub.errors.GatedRepoError) for cause in causes):
        return (
            f"{name!r} is a gated model:\n{details}Ask for access on its Hugging Face page, then run `hf auth login` "
            "or set HF_TOKEN."
        )
    return (
        f"{name!r} is not a folder, and Hugging Face didn't supply a model of that name:\n{details}"
        "Check the name and the connection, set HF_TOKEN if it is private, or pass --config.pretrained=FOLDER."
    )


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"Can't read {path}: {error.strerror}. A Hugging Face model folder needs this file.") from error
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}. Mend it or download it again.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} should hold a JSON object. Mend it or download it again.")
    return content


def read_json_if_present(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
