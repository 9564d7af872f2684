"""Opens what earlier releases stored. No other module of the driver knows their forms."""

import contextlib
import copy
import fnmatch
import inspect
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from ..config.records import Recorder, name_of_object
from .buckets import files_below, in_bucket, names_in
from .ledger import Ledger

# For each family of configs: the fields that it always had, by which it is known, and those that it gained later.
# A gained field's value here is the one that does what a run without it did. That need not be today's default.
_GAINED_FIELDS: dict[tuple[str, ...], dict[str, Any]] = {
    ("model_args", "momentum"): {"image_size": 0, "validation_fraction": 0.1, "label_column": "", "bit_depth": 0},
    ("text_encoding",): {"text_field": "", "prompt_field": "", "skip_bad_records": False, "validation_dataset": ""},
    ("text_encoding", "pretrained"): {
        "lora_rank": 0,
        "lora_alpha": 32.0,
        "export": "float32",
        "num_epochs": None,
        "share_history": None,  # It acts as false, and marks the run for `with_earlier_defaults`.
        "export_checkpoint": "last",
    },
}

# The names that releases without a ledger wrote.
_FROM_THE_START = ["config.json", "images.json", "vocabulary.json", "report/start.*"]
_RESULTS = ["summary.json", "curves.png", "scales.png", "report/end.*", "report/diverged.*"]
_MODEL = [
    "model/added_tokens.json",
    "model/chat_template.jinja",
    "model/generation_config.json",
    "model/merges.txt",
    "model/model-?????-of-?????.safetensors",
    "model/special_tokens_map.json",
    "model/tokenizer.json",
    "model/tokenizer.model",
    "model/tokenizer_config.json",
    "model/vocab.json",
]
_ADAPTER = ["adapter/adapter_config.json", "adapter/adapter_model.safetensors"]
_SHARD_INDEX = "model/model.safetensors.index.json"
_TABLES = {
    "predict": ("file,label,probability\r\n", "predictions.csv"),
    "sweep": ("index,run,", "sweep.csv", "sweep.png"),
}


def migrated_config(saved: Mapping[str, Any]) -> dict[str, Any]:
    """A config.json as this release would have recorded the same run."""
    config = dict(saved)
    for family, gained in _GAINED_FIELDS.items():
        if all(field in saved for field in family):
            config = gained | config
    return config


def with_earlier_defaults(config: ConfigDict, saved: Mapping[str, Any]) -> ConfigDict:
    """A fine-tune that began under other defaults keeps its values, in the fields that nobody has set."""
    if saved.get("share_history", True) is not None or "share_history" not in config:
        return config
    config = copy.deepcopy(config)
    names = ("learning_rate", "sequence_length", "share_history", "num_epochs", "num_steps")
    unset = [name for name in names if getattr(config.get_ref(name), "is_default", False)]
    if "num_epochs" not in unset:  # It gives the length then.
        unset = [name for name in unset if name != "num_steps"]
    config.update({name: saved[name] for name in unset})
    return config


class _RecorderByName(Recorder):
    def record_object(self, value: Any) -> Any:
        if getattr(value, "__name__", "") == "<lambda>":
            with contextlib.suppress(OSError):  # A lambda typed at a prompt has no source.
                return " ".join(inspect.getsource(value).split())
        return name_of_object(value)


def first_record(value: Any) -> Any:
    """As the first release recorded a value and named a sweep's folder: a function by name, a lambda by its line."""
    return _RecorderByName(object).record(value)


def migrated_tensor(entry: Mapping[str, Any]) -> Mapping[str, Any]:
    """An entry of a checkpoint's manifest. It had a `layout`, or only a `block_size`, in place of a `format`."""
    if "format" in entry:
        return entry
    dtype, _, sizes = entry["arrays"]["data"].partition("[")
    shape = json.loads(f"[{sizes}")
    if "scale" not in entry["arrays"]:
        return {**entry, "shape": shape, "dtype": dtype, "format": None}
    layout = json.loads(entry["layout"]) if "layout" in entry else entry
    if dtype == "uint8":  # Two 4-bit entries in each byte.
        shape[-1] = 2 * shape[-1] - layout["padding"]
    format = {"dtype": dtype, "block_size": layout["block_size"]} | (layout.get("named_format") or {})
    return {**entry, "shape": shape, "dtype": "float32", "format": format}


def adopt_run(ledger: Ledger, config: Mapping[str, Any], steps: Iterable[int]) -> None:
    """Fills the ledger of a run that has none, as `RunFolder` would have. `steps` are those of its checkpoints."""
    workdir = ledger.folder
    names = [name for name in _files_of(workdir) if not _is_same_file(workdir / name, config.get("dataset"))]
    results = _matching(names, _RESULTS)
    has_ended = "summary.json" in names or "curves.png" in names  # A summary was deleted when its run was extended.
    if has_ended and config["task"] == "language":
        results += _language_results(config, names)
    kept = _matching(names, _FROM_THE_START)
    ledger.notes = {"kept": kept, "result": results, "inputs": _inputs(workdir, steps)}
    ledger.adopt([*_matching(names, [*kept, *results]), "metrics.jsonl", "scales.jsonl"])
    if config["task"] not in ("image", "language"):  # Its names are unknown. It may write them again, and deletes none.
        ledger.adopt(names)


def adopt_table(ledger: Ledger) -> None:
    """Gives a new ledger of `--predict` or of a sweep the table that has our header, and the files beside it."""
    header, *names = _TABLES[ledger.writer]
    path = ledger.folder / names[0]
    if ledger.is_new and path.exists() and not path.is_dir() and path.read_bytes().startswith(header.encode()):
        ledger.adopt(names)


def adopt_errors(sweep: Ledger, folders: Iterable[str]) -> None:
    """A sweep from before there was a ledger also wrote the error.txt in its runs' folders."""
    if sweep.is_new and sweep.files:
        for errors in (Ledger(sweep.folder / folder, "error") for folder in folders):
            if errors.is_new and (errors.folder / "error.txt").exists():
                errors.adopt(["error.txt"])
                errors.publish({})


def _language_results(config: Mapping[str, Any], names: list[str]) -> list[str]:
    """With those that every such run wrote, even if they have gone since."""
    results = ["sample.txt"] if config.get("sample_tokens") else []
    if "pretrained" in config:
        weights = _SHARD_INDEX if _SHARD_INDEX in names else "model/model.safetensors"
        results += ["model/config.json", weights, *_matching(names, _MODEL)]
    return [*results, *_ADAPTER] if config.get("lora_rank") else results


def _inputs(workdir: Path, steps: Iterable[int]) -> dict[str, list[str]]:
    """Only checkpoints recorded the data, and nothing recorded the rest."""
    for step in steps:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):  # Damaged.
            manifest = json.loads((workdir / "checkpoints" / str(step) / "manifest.json").read_bytes())
            return {"data": ["dataset", manifest["data_fingerprint"]]}
    return {}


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
