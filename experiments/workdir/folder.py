"""What a workdir holds, and whether a config and its inputs may continue it.

The rule that a run knows its inputs holds here: `changed_fields` for the config, and `check_inputs` for the rest.
"""

import contextlib
import fnmatch
import json
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from ..config.loading import task_class
from ..config.migrations import migrated, with_earlier_defaults
from ..config.records import matches, record
from ..config.surroundings import surroundings
from ..errors import Refused
from ..tasks.task import Input
from .buckets import copy_file, files_below, in_bucket, names_in
from .files import check_format_version, read_json
from .ledger import FOLDER, Ledger

CONFIG = "config.json"
SUMMARY = "summary.json"
SAVING = ".saving-"  # With a step, the name of a file that marks that step's checkpoint as not whole.

LENGTH = frozenset({"num_epochs", "num_steps"})
# Where a run runs, and what it writes.
CIRCUMSTANCES = frozenset(
    {
        "sharding",
        "checkpoint_every_steps",
        "keep_checkpoints",
        "log_every_steps",
        "eval_every_steps",
        "max_nonfinite_steps",
        "report",
    }
)

Changes = dict[str, tuple[Any, Any]]  # The old and the new value of each thing that differs.


def checkpoint_steps(folder: Path) -> list[int]:
    names = names_in(folder)
    return sorted(int(name) for name in names if re.fullmatch("0|[1-9][0-9]*", name) and SAVING + name not in names)


def has_results(workdir: Path) -> bool:
    return bool(checkpoint_steps(workdir / "checkpoints")) or (workdir / SUMMARY).exists()


def read_summary(workdir: Path) -> dict[str, Any] | None:
    summary = read_json(workdir / SUMMARY)
    if summary is not None:
        check_format_version(summary, workdir / SUMMARY)
    return summary


def finished_step(workdir: Path) -> int | None:
    """The last step of the result that stands, if there is one."""
    summary = read_summary(workdir)
    return summary["steps"] if summary and summary["status"] == "finished" else None


def read_config(workdir: Path) -> dict[str, Any] | None:
    """None if there is no config.json, or it is another program's."""
    saved = read_json(workdir / CONFIG)
    return migrated(saved) if saved is not None and {"task", "policy"} <= saved.keys() else None


def as_begun(workdir: Path, config: ConfigDict) -> ConfigDict:
    """`config`, with any default that has changed since the workdir's run began put back."""
    saved = read_config(workdir)
    return with_earlier_defaults(config, saved) if saved and has_results(workdir) else config


def run_ledger(workdir: Path) -> Ledger:
    return Ledger(workdir, "run")


def fields_for_training(config: ConfigDict) -> frozenset[str]:
    """The fields that may change, and that can't be answered without the data."""
    return LENGTH | set(task_class(config).data_fields)


def changed_fields(workdir: Path, config: ConfigDict) -> Changes:
    """The fields that differ from those of the workdir's run. Refuses those that must not."""
    if not has_results(workdir):
        return {}
    saved = read_config(workdir)
    if saved is None:
        raise Refused(
            f"{workdir} holds files that a run would overwrite, and no config.json of a run. Choose another workdir."
        )
    notes = run_ledger(workdir).notes
    changes = _differences(saved, config)
    # Where an input lies may change, if its contents can be compared.
    may_change = fields_for_training(config) | CIRCUMSTANCES | {field for field, _ in notes.get("inputs", {}).values()}
    may_change |= set(task_class(config).resumable_fields)
    for field, values in surroundings(config).items():
        before = notes.get("surroundings", {}).get(field, {})
        for name in before.keys() & values.keys():
            if field not in may_change and field not in changes and before[name] != values[name]:
                changes[f"{field}, by {name}"] = (before[name], values[name])
    if changes.keys() - may_change:
        raise refusal(workdir, changes, "with another config")
    return changes


def _differences(saved: Mapping[str, Any], config: ConfigDict) -> Changes:
    names = [name for name in dict.fromkeys([*saved, *config]) if not matches(saved.get(name), config.get(name))]
    return {name: (saved.get(name), record(config.get(name))) for name in names}


def recorded_inputs(workdir: Path) -> dict[str, Input]:
    """What the workdir's results were made from. Before there was a ledger, only checkpoints recorded the data."""
    if not has_results(workdir):
        return {}
    if inputs := run_ledger(workdir).notes.get("inputs"):
        return {name: Input(*entry) for name, entry in inputs.items()}
    for step in checkpoint_steps(workdir / "checkpoints"):
        with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):  # It may be damaged.
            manifest = json.loads((workdir / "checkpoints" / str(step) / "manifest.json").read_bytes())
            return {"data": Input("dataset", manifest["data_fingerprint"])}
    return {}


def check_inputs(workdir: Path, config: ConfigDict, inputs: Mapping[str, Input]) -> None:
    """Refuses inputs that are not those of the workdir's results. One that has merely gone is not compared."""
    recorded, changes, names = recorded_inputs(workdir), changed_fields(workdir, config), []
    for name, (field, digest) in recorded.items():
        if name in inputs and inputs[name].digest != digest:
            what = f"the checksum of the {name} ({field}={record(config.get(field))})"
            changes[what] = (digest[:12], inputs[name].digest[:12])
            names.append(name)
        elif name not in inputs and field in changes:  # It is not in the new place, or was left out.
            names.append(name)
    if names:
        only_data = {recorded[name].field for name in names} <= set(task_class(config).data_fields)
        raise refusal(workdir, changes, f"whose {' and '.join(names)} changed", weights_may_suit=only_data)


def refusal(workdir: Path, changes: Changes, why: str, *, weights_may_suit: bool = True) -> Refused:
    rows = [f"  {name}: {old!r} there, {new!r} now" for name, (old, new) in changes.items()]
    fix = "Restore it, or choose another workdir."
    if weights_may_suit and checkpoint_steps(workdir / "checkpoints"):
        fix += f" A new run of the same model can start from these weights: --config.init_from={workdir}"
    return Refused("\n".join([f"{workdir} holds a run {why}:", *rows, fix]))


def ending_of(workdir: Path, config: ConfigDict) -> dict[str, Any] | None:
    """The summary with which a run of `config` has ended here. None if `config` asks for more."""
    asked = changed_fields(workdir, config).keys() - CIRCUMSTANCES
    summary, ledger = read_summary(workdir), run_ledger(workdir)
    if ledger.is_pending:  # Its config.json and its summary may be of two results.
        return None
    if summary is None or not asked:
        return summary
    if summary["status"] == "diverged":
        return None if asked & fields_for_training(config) else summary
    extension = ledger.notes.get("diverged")
    if extension and not _differences(migrated(extension["config"]), config).keys() - CIRCUMSTANCES:
        return extension["summary"]
    return None


@contextlib.contextmanager
def local_view(workdir: Path, patterns: Sequence[str]) -> Iterator[Path]:
    """The workdir itself, or a temporary copy of those files in its bucket that match a pattern."""
    if not in_bucket(workdir):
        yield workdir
        return
    with tempfile.TemporaryDirectory() as local:
        for name in files_below(workdir):
            is_internal = name.startswith(("checkpoints/", FOLDER))
            if not is_internal and any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns):
                copy_file(workdir / name, Path(local, name))
        yield Path(local)
