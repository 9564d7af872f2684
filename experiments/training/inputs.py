"""Loading a run's task, and holding what it reads against what its workdir was made from."""

from pathlib import Path

from ml_collections import ConfigDict

from ..config.loading import task_class
from ..errors import Missing, UserError, explaining_memory
from ..processes import on_primary, say
from ..tasks.task import Input, Task
from ..workdir import checkpoints
from ..workdir.folder import check_inputs, local_view, recorded_inputs

_LESS_DATA = "Every process holds all of it. Use a part of the data, or smaller images."
_INITIAL_WEIGHTS = "initial weights"


def load_task(config: ConfigDict) -> Task:
    try:
        with explaining_memory("loading the data", _LESS_DATA):
            return task_class(config)(config)
    except FileNotFoundError as error:
        raise Missing(f"{error}. Put it there, then rerun the same command.") from error


def load_task_without_data(config: ConfigDict, workdir: Path) -> Task:
    with local_view(workdir, task_class(config).needed_files) as local:
        return task_class(config).for_export(config, local)


def inputs_of(task: Task) -> dict[str, Input]:
    inputs = task.input_digests()
    if task.config.init_from and (digest := checkpoints.fingerprint(task.config.init_from)):
        inputs[_INITIAL_WEIGHTS] = Input("init_from", digest)
    return inputs


def check_frozen_weights(task: Task, inputs: dict[str, Input]) -> None:
    """Frozen weights that come from `init_from` must be this run's base, into which the trained ones are merged."""
    if not task.frozen or _INITIAL_WEIGHTS not in inputs:
        return
    source = checkpoints.locate(task.config.init_from).parents[1]
    for name, (field, digest) in recorded_inputs(source).items():
        if field not in (*task.data_fields, "init_from") and name in inputs and inputs[name].digest != digest:
            raise UserError(
                f"The {name} ({field}={task.config[field]}) has changed since the run in init_from was trained on it. "
                "Restore it, or leave init_from out."
            )


def check_continued_run(workdir: Path, config: ConfigDict, inputs: dict[str, Input]) -> None:
    """A run that goes on from its own checkpoint doesn't read `init_from`, so that run may have gone on too."""
    before, now = recorded_inputs(workdir).get(_INITIAL_WEIGHTS), inputs.get(_INITIAL_WEIGHTS)
    others = {name: input for name, input in inputs.items() if name != _INITIAL_WEIGHTS}
    if before and now and before != now:
        check_inputs(workdir, config, others)
        say(
            f"The weights in init_from={config.init_from} have changed. This run goes on from those that it began with."
        )
    else:
        check_inputs(workdir, config, inputs)


def check_earlier_run(workdir: Path, config: ConfigDict) -> None:
    """Refuses if the results in `workdir` are not of today's inputs. They outlive an input that has gone."""
    try:
        task = load_task(config)
    except Missing as missing:
        say(f"Not every input could be compared with the run's. {missing}")
        try:
            task = load_task_without_data(config, workdir)
        except Missing:
            return
    on_primary(lambda: check_inputs(workdir, config, inputs_of(task)))
