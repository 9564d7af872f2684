"""A config field's one definition: its default, its check, and whether it may change when a run resumes."""

import dataclasses
import enum
import math
import numbers
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ml_collections import ConfigDict, FieldReference

import scaled_training as st

from ..errors import UserError, suggest

Check = Callable[[str, Any], None]  # Takes a field's name and value, and raises UserError for a bad one.


class OnResume(enum.Enum):
    """What it means when a field differs from that of the run in the workdir."""

    FIXED = enum.auto()  # The command is refused.
    FREE = enum.auto()  # Only where the run runs changes, or what it logs.
    LENGTH = enum.auto()  # The run gets longer.
    DATA = enum.auto()  # The data lies elsewhere or is read in another way. The examples must be the same.
    EXPORT = enum.auto()  # A finished run writes its task's files again.


@dataclasses.dataclass(frozen=True)
class Field:
    """With a `kind`, a field is a `Setting` of that type: `object` takes anything, and the default may be None."""

    default: Any
    check: Check | None = None
    on_resume: OnResume = OnResume.FIXED
    kind: type | None = None


Fields = Mapping[str, Field]


class Setting(FieldReference):
    """A field's value, which knows whether it has been set since the config was made."""

    def __init__(self, default: Any, kind: type) -> None:
        super().__init__(default, kind)
        self.is_default = True

    def set(self, value: Any, type_safe: bool = True) -> None:
        super().set(value, type_safe)
        self.is_default = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)


def with_defaults(fields: Fields, **defaults: Any) -> dict[str, Field]:
    return {**fields, **{name: dataclasses.replace(fields[name], default=x) for name, x in defaults.items()}}


def new_config(fields: Fields, **defaults: Any) -> ConfigDict:
    """A config with these fields. It is locked, so that a typo is an error."""
    config = ConfigDict()
    for name, field in with_defaults(fields, **defaults).items():
        config[name] = Setting(field.default, field.kind) if field.kind else field.default
    return config.lock()


def number(*, at_least: float | None = None, above: float | None = None, below: float | None = None) -> Check:
    def check(name: str, value: Any) -> None:
        if not (
            isinstance(value, numbers.Real)
            and math.isfinite(value)
            and (at_least is None or float(value) >= at_least)
            and (above is None or float(value) > above)
            and (below is None or float(value) < below)
        ):
            bounds = {"of at least": at_least, "above": above, "below": below}
            wanted = " and ".join(f"{words} {bound}" for words, bound in bounds.items() if bound is not None)
            raise UserError(f"{name} is {value!r}. Set it to a finite number {wanted}.")

    return check


def one_of(names: Collection[str], or_else: Any = ()) -> Check:
    """A name, or an instance of `or_else`."""

    def check(name: str, value: Any) -> None:
        if not isinstance(value, or_else) and not (isinstance(value, str) and value in names):
            raise UserError(f"Unknown {name} {value!r}. {suggest(value, names)}")

    return check


def not_empty(advice: str) -> Check:
    def check(name: str, value: Any) -> None:
        if not value:
            raise UserError(f"{name} is empty. {advice}")

    return check


POLICIES = ("none", "auto", *st.Policy.presets())

# What the training loop reads, whatever the task. docs/experiments.md explains them.
COMMON_FIELDS: Fields = {
    "task": Field("image", kind=object),
    "policy": Field("fp16", one_of(POLICIES, or_else=st.Policy), kind=object),
    "dataset": Field("mnist_5k", not_empty("Set it to a data set's name or path."), OnResume.DATA),
    "learning_rate": Field(0.1, number(at_least=0)),
    "batch_size": Field(128, number(at_least=1)),
    "accumulation_steps": Field(1, number(at_least=1)),
    "seed": Field(0, number(at_least=0, below=2**32)),
    "init_from": Field(""),
    "sharding": Field("data", one_of(["data", "fsdp"]), OnResume.FREE),
    "log_every_steps": Field(10, number(at_least=1), OnResume.FREE),
    "checkpoint_every_steps": Field(500, number(at_least=0), OnResume.FREE),
    "keep_checkpoints": Field(3, number(at_least=1), OnResume.FREE),
    "max_nonfinite_steps": Field(20, number(at_least=1), OnResume.FREE),
    "report": Field(True, on_resume=OnResume.FREE),
}
