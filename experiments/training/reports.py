"""The reports on a run's numerics, in the workdir's `report` folder."""

from pathlib import Path

import jax

import scaled_training as st

from ..errors import explaining_memory
from ..processes import on_primary, say
from ..tasks.task import PyTree
from ..workdir.files import write_json, write_text
from .allocator import release_freed_memory
from .steps import Steps

_SAMPLED_EXAMPLES = 32


class Reports:
    """Each is of one forward and backward pass, on one device's part of the latest batch. They share their programs.

    It runs on that device alone: sending tensors to the host would stall the others in their collectives.
    """

    def __init__(self, steps: Steps, folder: Path) -> None:
        self._steps, self._folder = steps, folder
        task = steps.task
        is_wanted = task.policy is not None and task.config.report
        self._report = st.report(jax.value_and_grad(task.loss, has_aux=True), policy=task.policy) if is_wanted else None

    def write(self, name: str, params: PyTree, variables: PyTree, steps_done: int) -> None:
        """Writes NAME.txt, NAME.json and NAME.png, and prints the verdict. Every process must call it."""
        steps, make_report = self._steps, self._report
        if make_report is None:
            return
        step, rows = max(steps_done - 1, 0), steps.micro_batch_size // steps.devices.count
        rows = rows if name == "diverged" else min(rows, _SAMPLED_EXAMPLES)  # There, any one example may be the cause.
        batch = {key: array[:rows] for key, array in steps.task.train_batch(step).items()}
        params, variables = steps.devices.to_local_device((params, variables))

        def write() -> None:
            report, stem = make_report(params, variables, batch, steps.keys(step)[0]), self._folder / name
            self._folder.mkdir(exist_ok=True)
            write_text(stem.with_suffix(".txt"), f"{report}\n")
            write_json(stem.with_suffix(".json"), report.to_dict())
            report.plot(stem.with_suffix(".png"))
            say(
                report.verdict
                + ("" if report.is_accurate else f"\nSee report/{name}.txt in the workdir for what to change.")
            )

        release_freed_memory()
        with explaining_memory("making a report", "Raise accumulation_steps, lower batch_size, or set report=false."):
            on_primary(write)
        release_freed_memory()
