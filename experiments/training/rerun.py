"""Holds a config and its inputs against the run that a workdir already has."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from ..config.fields import OnResume
from ..config.records import record
from ..config.surroundings import Surroundings
from ..errors import Refused
from ..tasks.registry import task_class
from ..tasks.task import Input
from ..workdir import checkpoints
from ..workdir.buckets import in_bucket
from ..workdir.migrations import first_record, migrated_config, with_earlier_defaults
from ..workdir.run_folder import driver_names
from ..workdir.saved_run import SavedRun

Changes = dict[str, tuple[Any, Any]]  # The old and the new value of each thing that differs.


class Rerun:
    """It changes nothing. Every process makes one before the config's code runs, and only process 0 asks it."""

    def __init__(self, config: ConfigDict, workdir: Path) -> None:
        self.workdir, self.saved = workdir, SavedRun(workdir)
        if self.saved.has_results and self.saved.config:
            config = with_earlier_defaults(config, self.saved.config)
        self.config, self.task_class = config, task_class(config)
        self.recorded, self.surroundings = record(config), Surroundings(config)

    def may_change(self, *kinds: OnResume) -> set[str]:
        return self.task_class.fields_that_change(self.config, *kinds)

    def changed(self, *kinds: OnResume) -> list[str]:
        return [name for name in self.changes if name in self.may_change(*kinds)]

    @functools.cached_property
    def changes(self) -> Changes:
        """The fields that differ from those of the saved run. Refuses those that must not."""
        if not self.saved.has_results:
            return {}
        if self.saved.config is None:
            raise Refused(
                f"{self.workdir} holds files that a run would overwrite, and no config.json of a run. "
                "Choose another workdir."
            )
        changes = self._differences(self.saved.config)
        allowed = self.may_change(OnResume.FREE, OnResume.LENGTH, OnResume.DATA, OnResume.EXPORT)
        allowed |= {field for field, _ in self.saved.inputs.values()}  # An input may move. Its contents are compared.
        for field, values in self.surroundings.settings().items():
            before = self.saved.ledger.notes.get("surroundings", {}).get(field, {})
            for name in before.keys() & values.keys():
                if field not in allowed and field not in changes and before[name] != values[name]:
                    changes[f"{field}, by {name}"] = (before[name], values[name])
        if forbidden := {name: values for name, values in changes.items() if name not in allowed}:
            raise self.refusal("with another config", forbidden)
        return changes

    def ending(self) -> dict[str, Any] | None:
        """The summary with which a run of this config has ended here. None if the config asks for more."""
        free, summary = self.may_change(OnResume.FREE), self.saved.summary
        asks_for_more = bool(self.changes.keys() - free)
        if self.saved.ledger.is_pending:  # Its config.json and its summary may be of two results.
            return None
        if summary is None or not asks_for_more:
            return summary
        if summary["status"] == "diverged":
            return None if self.changed(OnResume.LENGTH, OnResume.DATA) else summary
        extension = self.saved.ledger.notes.get("diverged")
        if extension and self._differences(migrated_config(extension["config"])).keys() <= free:
            return extension["summary"]
        return None

    def lost_files(self) -> list[str]:
        """The files that a finished run's task wrote, and that have been deleted since."""
        if self.saved.finished_step is None:
            return []
        notes = self.saved.ledger.notes
        names = {*notes.get("kept", ()), *notes.get("result", ())} - set(driver_names(self.config))
        return sorted(name for name in names if not name.startswith("report/") and not (self.workdir / name).exists())

    def check_room(self) -> None:
        """Refuses a file of the user's that is in the way of one that the run is known to write."""
        if not self.saved.ledger.is_pending:
            self.saved.ledger.check([*driver_names(self.config), *self.task_class.output_names(self.config)])
        checkpoints.check_room(self.workdir)

    def check_inputs(self, inputs: Mapping[str, Input]) -> None:
        """Refuses inputs that are not those of the saved run. One that has merely gone is not compared."""
        changes, fields = dict(self.changes), {}
        for name, (field, digest) in self.saved.inputs.items():
            if name in inputs and inputs[name].digest != digest:
                what = f"the checksum of the {name} ({field}={self.recorded.get(field)})"
                changes[what] = (digest[:12], inputs[name].digest[:12])
                fields[name] = field
            elif name not in inputs and field in changes:  # It is not in the new place, or was left out.
                fields[name] = field
        if fields:
            only_data = self.may_change(OnResume.DATA).issuperset(fields.values())
            raise self.refusal(f"whose {' and '.join(fields)} changed", changes, weights_may_suit=only_data)

    def check_not_an_output(self, field: str) -> None:
        """An earlier run's file is ours to replace, but not once it has been made an input."""
        location = self.config.get(field)
        if in_bucket(self.workdir) or not isinstance(location, str):
            return
        for name in self.task_class.output_names(self.config):
            if Path(location).expanduser().resolve().is_relative_to((self.workdir / name).resolve()):
                raise Refused(f"The run would overwrite {name}, which is its {field}. Choose another workdir.")

    def refusal(self, why: str, changes: Changes | None = None, *, weights_may_suit: bool = True) -> Refused:
        rows = [f"  {name}: {old!r} there, {new!r} now" for name, (old, new) in (changes or self.changes).items()]
        fix = "Restore it, or choose another workdir."
        if weights_may_suit and self.saved.steps:
            fix += f" A new run of the same model can start from these weights: --config.init_from={self.workdir}"
        return Refused("\n".join([f"{self.workdir} holds a run {why}:", *rows, fix]))

    def _differences(self, saved: Mapping[str, Any]) -> Changes:
        now = self.recorded
        names = [name for name in {**saved, **now} if saved.get(name) != now.get(name)]
        names = [name for name in names if saved.get(name) != first_record(self.config.get(name))]
        return {name: (saved.get(name), now.get(name)) for name in names}
