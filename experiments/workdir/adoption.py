"""Which files are ours in a workdir from before there was a ledger. Such a release wrote only these names."""

import fnmatch
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .buckets import files_below, in_bucket, names_in
from .ledger import Ledger

_FROM_THE_START = ["config.json", "images.json", "vocabulary.json", "report/start.*"]
_RESULTS = ["summary.json", "curves.png", "scales.png", "report/end.*", "report/diverged.*"]
_MODEL = [
    "model/added_tokens.json",
    "model/chat_template.jinja",
    "model/config.json",
    "model/generation_config.json",
    "model/merges.txt",
    "model/model-?????-of-?????.safetensors",
    "model/model.safetensors",
    "model/model.safetensors.index.json",
    "model/special_tokens_map.json",
    "model/tokenizer.json",
    "model/tokenizer.model",
    "model/tokenizer_config.json",
    "model/vocab.json",
]
_ADAPTER = ["adapter/adapter_config.json", "adapter/adapter_model.safetensors"]


def adopt_run(ledger: Ledger, config: Mapping[str, Any]) -> None:
    """`config` is the run's config.json. The notes get `kept` and `result`, as `RunFolder` would have written them."""
    workdir = ledger.folder
    names = [name for name in _files_of(workdir) if not _is_same_file(workdir / name, config.get("dataset"))]
    results = list(_RESULTS)
    has_ended = "summary.json" in names or "curves.png" in names  # A summary was deleted when its run was extended.
    if has_ended and config["task"] == "language":
        results += _MODEL if "pretrained" in config else []
        results += _ADAPTER if config.get("lora_rank") else []
        results += ["sample.txt"] if config.get("sample_tokens") else []
    ledger.notes = {"kept": _matching(names, _FROM_THE_START), "result": _matching(names, results)}
    ledger.adopt([*ledger.notes["kept"], *ledger.notes["result"], "metrics.jsonl", "scales.jsonl"])
    if config["task"] not in ("image", "language"):  # Its names are unknown. It may write them again, and deletes none.
        ledger.adopt(names)


def adopt_table(ledger: Ledger, name: str, start: str, *companions: str) -> None:
    """Adopts a table that has our header, and the files that were written with it."""
    path = ledger.folder / name
    if ledger.is_new and path.exists() and not path.is_dir() and path.read_bytes().startswith(start.encode()):
        ledger.adopt([name, *companions])


def _files_of(workdir: Path) -> list[str]:
    names = []
    for name in set(names_in(workdir)) - {"checkpoints"}:
        inside = [f"{name}/{inner}" for inner in files_below(workdir / name)]
        names += inside if (workdir / name).is_dir() else [name]
    return sorted(names)


def _is_same_file(path: Path, other: object) -> bool:
    return not in_bucket(path) and isinstance(other, str) and path.resolve() == Path(other).expanduser().resolve()


def _matching(names: list[str], patterns: list[str]) -> list[str]:
    return [name for name in names if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)]
