"""Decides what a command is to do in its workdir, or refuses it. Nothing here changes the workdir."""

import dataclasses
import enum
from typing import Any

from ..config.fields import OnResume
from ..errors import Damaged, Missing, Refused, UserError, explaining_memory
from ..processes import on_primary, say
from ..tasks.task import Input, Task
from ..workdir import checkpoints, restoring
from ..workdir.saved_run import CHECKPOINTS, SavedRun, local_view
from .finished import step_in_use
from .rerun import Rerun

_LESS_DATA = "Every process holds all of it. Use a part of the data, or smaller images."
_INITIAL_WEIGHTS = "initial weights"


class Action(enum.StrEnum):
    START = enum.auto()
    RESUME = enum.auto()  # An unfinished run goes on from a checkpoint.
    EXTEND = enum.auto()  # A finished one does. Its result stands until the longer run has finished.
    EXPORT = enum.auto()  # A finished run writes its task's files again.
    NOTHING = enum.auto()  # A run of this config has ended here.


@dataclasses.dataclass
class Decision:
    """It holds only JSON data, which process 0 can send to the others."""

    action: Action
    summary: dict[str, Any] = dataclasses.field(default_factory=dict)  # Of the run that has ended here.
    manifest: dict[str, Any] = dataclasses.field(default_factory=dict)  # Of the checkpoint to go on from.
    damaged: dict[str, str] = dataclasses.field(default_factory=dict)  # Each later one's name, and its damage.
    inputs: dict[str, Input] = dataclasses.field(default_factory=dict)
    starts_again: bool = False  # Whether an export also needs `Task.start`, as a file that it wrote has gone.

    def __post_init__(self) -> None:
        self.action = Action(self.action)  # It arrives as a string.


def decide(rerun: Rerun) -> tuple[Decision, Task | None]:
    """Also returns the task that it has loaded, unless there is nothing to do. Every process must call it."""
    if summary := on_primary(lambda: _complete_ending(rerun)):
        check_ended_run(rerun)
        return Decision(Action.NOTHING, summary), None
    on_primary(rerun.check_room)
    try:
        task, has_data = _load(rerun), True
    except Missing:
        if on_primary(lambda: bool(rerun.changed(OnResume.LENGTH, OnResume.DATA) or not rerun.saved.finished_step)):
            raise
        task, has_data = _load_without_data(rerun), False
    return Decision(**on_primary(lambda: vars(_decide_with(rerun, task, has_data)))), task


def check_ended_run(rerun: Rerun) -> None:
    """Refuses if the saved results are not of today's inputs. They outlive an input that has gone."""
    try:
        task = _load(rerun)
    except Missing as missing:
        say(f"Not every input could be compared with the run's. {missing}")
        try:
            task = _load_without_data(rerun)
        except Missing:
            return
    on_primary(lambda: rerun.check_inputs(_inputs_of(task)))


def _complete_ending(rerun: Rerun) -> dict[str, Any] | None:
    summary = rerun.ending()
    return None if summary and summary["status"] == "finished" and rerun.lost_files() else summary


def _decide_with(rerun: Rerun, task: Task, has_data: bool) -> Decision:
    inputs, summary, finished = _checked_inputs(rerun, task), rerun.saved.summary or {}, rerun.saved.finished_step
    if finished and (not has_data or task.total_steps == finished):
        _check_can_export(rerun, step_in_use(task, summary))
        lost_kept_file = not set(rerun.lost_files()).isdisjoint(rerun.saved.ledger.notes.get("kept", ()))
        return Decision(Action.EXPORT, summary, inputs=inputs, starts_again=has_data and lost_kept_file)
    manifest, damaged = checkpoints.newest_intact(rerun.workdir)
    if manifest is None:
        if summary.get("steps"):
            raise rerun.refusal("that has ended, with no checkpoint left to continue from")
        return Decision(Action.START, summary, damaged=damaged, inputs=inputs)
    reached, progress = max(manifest["step"], summary.get("steps", 0)), manifest["progress"]
    is_unscored = manifest["step"] == task.total_steps != progress["evaluated_step"]
    if reached > task.total_steps or is_unscored:
        raise rerun.refusal(f"that is at step {reached}, and can only get longer")
    if task.uses_best and progress.get("best_step"):
        _check_can_export(rerun, progress["best_step"])
    return Decision(Action.RESUME if finished is None else Action.EXTEND, summary, manifest, damaged, inputs)


def _check_can_export(rerun: Rerun, step: int) -> None:
    path, fix = rerun.workdir / CHECKPOINTS / str(step), "Restore it, or choose another workdir."
    if rerun.config.get("export_checkpoint") == "best":
        fix = "Restore it, or export the last checkpoint: --config.export_checkpoint=last"
    if step not in rerun.saved.steps:
        lost = "".join(f" {name} has gone." for name in rerun.lost_files()[:1])
        raise Refused(
            f"{rerun.workdir} holds a run with no checkpoint left of step {step} to write its files from.{lost} {fix}"
        )
    try:
        checkpoints.verified(path)
    except Damaged as damage:
        raise Refused(f"{damage} The run's files are written from it. {fix}") from None


def _load(rerun: Rerun) -> Task:
    try:
        with explaining_memory("loading the data", _LESS_DATA):
            return rerun.task_class(rerun.config)
    except FileNotFoundError as error:
        raise Missing(f"{error}. Put it there, then rerun the same command.") from error


def _load_without_data(rerun: Rerun) -> Task:
    with local_view(rerun.workdir, rerun.task_class.needed_files) as local:
        return rerun.task_class.for_export(rerun.config, local)


def _inputs_of(task: Task) -> dict[str, Input]:
    inputs = task.input_digests()
    if task.config.init_from and (digest := restoring.fingerprint(task.config.init_from)):
        inputs[_INITIAL_WEIGHTS] = Input("init_from", digest)
    return inputs


def _checked_inputs(rerun: Rerun, task: Task) -> dict[str, Input]:
    """A run that goes on from its own checkpoint doesn't read `init_from`, so that run may have gone on too."""
    inputs = _inputs_of(task)
    before, now = rerun.saved.inputs.get(_INITIAL_WEIGHTS), inputs.get(_INITIAL_WEIGHTS)
    if before and now and Input(*before) != now:
        rerun.check_inputs({name: input for name, input in inputs.items() if name != _INITIAL_WEIGHTS})
        say(f"The weights in init_from={task.config.init_from} have changed. This run keeps those that it began with.")
    else:
        rerun.check_inputs(inputs)
    if task.frozen and now:
        _check_frozen_weights(rerun, inputs)
    for field, _ in inputs.values():
        rerun.check_not_an_output(field)
    return inputs


def _check_frozen_weights(rerun: Rerun, inputs: dict[str, Input]) -> None:
    """Frozen weights that come from `init_from` must be this run's base, into which the trained ones are merged."""
    may_differ = {*rerun.may_change(OnResume.DATA), "init_from"}
    for name, (field, digest) in SavedRun.around(rerun.config.init_from).inputs.items():
        if field not in may_differ and name in inputs and inputs[name].digest != digest:
            raise UserError(
                f"The {name} ({field}={rerun.config[field]}) has changed since the run in init_from was trained on it. "
                "Restore it, or leave init_from out."
            )
