"""Runs a sweep, once nothing in its workdir or its inputs stands against that."""

import os
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from ..config.records import record
from ..errors import Diverged, Interrupted, Refused, UserError
from ..processes import is_primary, on_primary, say
from ..tasks.registry import check_config
from ..training.decision import check_ended_run
from ..training.rerun import Rerun
from ..training.train import train_and_evaluate
from ..workdir.buckets import as_path, explaining_storage
from ..workdir.files import to_json
from ..workdir.lock import Busy, check_writable
from ..workdir.saved_run import CONFIG, SavedRun
from .comparison import ERROR, check_room_for_comparison, forget_error, record_error, write_comparison
from .planning import Run, in_earlier_folders


@explaining_storage()
def run_sweep(runs: Sequence[Run], workdir: str | os.PathLike[str], index: int | None = None) -> list[str]:
    """Trains the runs that have not ended, or only run `index`, and compares all. Returns the folders that failed."""
    workdir = as_path(workdir)
    if index is not None and not 0 <= index < len(runs):
        raise UserError(f"--run-index is {index}, but the sweep has {len(runs)} runs. Use 0 to {len(runs) - 1}.")
    runs = in_earlier_folders(runs, workdir)
    chosen = runs if index is None else [runs[index]]
    begun = on_primary(lambda: [run.folder for run in runs if SavedRun(workdir / run.folder).has_results])
    new = [run for run in chosen if run.folder not in begun]
    for run in new:
        with run.config() as config:
            check_config(config)
    on_primary(lambda: check_writable(workdir))
    on_primary(lambda: _check_workdir(runs, chosen, workdir))
    _check_inputs(runs, workdir)
    failed = []
    for position, run in enumerate(runs):
        if index in (None, position):
            say(f"\nRun {position} (0 to {len(runs) - 1}): {run.label}")
            if not _train(run, workdir):
                failed.append(run.folder)
    if new:  # An input may have changed between two runs.
        _check_inputs(runs, workdir)
    on_primary(lambda: write_comparison(runs, workdir))
    return failed


def _check_workdir(runs: Sequence[Run], chosen: Sequence[Run], workdir: Path) -> None:
    if (workdir / CONFIG).exists():
        raise UserError(f"{workdir} holds a single run. Choose another workdir for the sweep.")
    check_room_for_comparison(runs, workdir)
    for run in runs:
        with run.rerun(workdir) as rerun:
            # This also refuses a changed config, with which the table would mix old results and new.
            if _ending(rerun) is None and run in chosen:
                rerun.check_room()


def _ending(rerun: Rerun) -> dict[str, Any] | None:
    """The summary of a run that needs no more work. Files that were deleted with its checkpoints stay deleted."""
    summary = rerun.ending()
    return None if rerun.lost_files() and rerun.saved.steps else summary


def _check_inputs(runs: Sequence[Run], workdir: Path) -> None:
    """Refuses if any run's results are not of today's inputs. Of runs that read the same, one is loaded."""

    def one_of_each() -> list[str]:
        folders = {}
        for run in runs:
            if inputs := SavedRun(workdir / run.folder).inputs:
                with run.config() as config:
                    sources = [record(config.get(field)) for field, _ in inputs.values()]
                folders[to_json([inputs, sources])] = run.folder
        return list(folders.values())

    folders = on_primary(one_of_each)
    for run in runs:
        if run.folder in folders:
            with run.rerun(workdir) as rerun:
                check_ended_run(rerun)


def _train(run: Run, workdir: Path) -> bool:
    """Whether the run came to an end. Diverging is one: it is the answer to the question that the run asked."""
    folder = workdir / run.folder
    try:
        with run.config() as config:
            if summary := on_primary(lambda: _ending(Rerun(config, folder))):
                say(f"It has already {summary['status']}, at step {summary['steps']}.")
            else:
                train_and_evaluate(config, folder)
    except Diverged as error:
        say(str(error))
    except Busy as error:
        say(f"Skipped: {error}")
        return True
    except (Interrupted, Refused):
        raise
    except Exception as error:
        expected = isinstance(error, UserError)
        cause = str(error) if expected else f"{type(error).__name__}: {error}"
        say(f"The run failed: {cause}" + ("" if expected else f"\nThe details are in {folder / ERROR}."))
        if is_primary():
            record_error(folder, f"{cause}\n" + ("" if expected else f"\n{traceback.format_exc()}"))
        if jax.process_count() > 1 and not expected:
            raise  # The other processes may not have failed, and would be left on another run.
        return False
    finally:
        jax.clear_caches()  # Compiled steps keep their run's task, and so its data, alive.
    on_primary(lambda: forget_error(folder))  # Left by an earlier try.
    return True
