"""What a sweep itself writes: the table and the plot that compare its runs, and why a run failed."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..config.loading import field_value
from ..config.records import describe
from ..errors import UserError
from ..processes import say
from ..training.rerun import Rerun
from ..workdir.buckets import explaining_storage
from ..workdir.files import to_csv, write_text
from ..workdir.ledger import Ledger
from ..workdir.lock import check_writable, flocked
from ..workdir.logs import METRICS, read_rows
from ..workdir.migrations import adopt_errors, adopt_table
from ..workdir.plots import plot_sweep
from .planning import Run

ERROR = "error.txt"
_TABLE, _PLOT = "sweep.csv", "sweep.png"
_SHOWN = ("status", "test_loss", "test_accuracy", "steps", "skipped_steps", "state_bytes_per_param")


def check_room_for_comparison(runs: Sequence[Run], workdir: Path) -> None:
    with _ledger(workdir) as (ledger, _):
        ledger.check([_TABLE, _PLOT])
        adopt_errors(ledger, [run.folder for run in runs])


def write_comparison(runs: Sequence[Run], workdir: Path) -> None:
    """Writes sweep.csv and sweep.png from what is on disk, so each job of an array brings them up to date."""
    swept = list(dict.fromkeys(name for run in runs for name in run.overrides))
    with _ledger(workdir) as (ledger, is_locked), tempfile.TemporaryDirectory() as draft:
        rows = []
        for position, run in enumerate(runs):
            with run.rerun(workdir) as rerun:
                fields = {name: describe(field_value(rerun.config, name)) for name in swept}
                rows.append({"index": position, "run": run.folder} | fields | _result(rerun))
        columns = list(dict.fromkeys(["index", "run", *swept, *_SHOWN, *(name for row in rows for name in row)]))
        columns = [name for name in columns if name != "format_version"]
        files = {name: Path(draft, name) for name in (_TABLE, _PLOT)}
        write_text(files[_TABLE], to_csv([columns, *(map(row.get, columns) for row in rows)]))
        labels = [
            run.label if len(run.label) <= 50 else f"{index}: {run.label[:45]}..." for index, run in enumerate(runs)
        ]
        metrics = [read_rows(workdir / run.folder / METRICS) for run in runs]
        plot_sweep(labels, metrics, rows, files[_PLOT])
        # Without a lock, one job's checksums could outlast another's files.
        ledger.publish(files, unchecked=() if is_locked else files)
    table = _table(rows, list(dict.fromkeys(["index", *swept, *_SHOWN])))
    say(f"\n{table}\n\nWrote {_TABLE} and {_PLOT} in {workdir}.")


def record_error(folder: Path, text: str) -> None:
    try:
        with explaining_storage(), tempfile.TemporaryDirectory() as draft:
            check_writable(folder)
            write_text(Path(draft, ERROR), text)
            Ledger(folder, "error").publish({ERROR: Path(draft, ERROR)})
    except UserError as error:
        say(f"Could not write {folder / ERROR}. {error}")


def forget_error(folder: Path) -> None:
    if (ledger := Ledger(folder, "error")).files:
        ledger.publish({}, superseded=[ERROR])


@contextlib.contextmanager
def _ledger(workdir: Path) -> Iterator[tuple[Ledger, bool]]:
    with flocked(workdir / ".sweep.lock", wait=True) as is_locked:
        ledger = Ledger(workdir, "sweep")
        ledger.complete()
        adopt_table(ledger)
        yield ledger, is_locked


def _result(rerun: Rerun) -> dict[str, Any]:
    """An error from a try with another config doesn't hide this config's results."""
    folder = rerun.workdir
    if summary := rerun.ending():
        return summary
    if ERROR in Ledger(folder, "error").files and (folder / ERROR).exists():
        return {"status": "failed", "error": (folder / ERROR).read_text(encoding="utf-8").partition("\n")[0]}
    return {"status": "unfinished" if rerun.saved.steps else "pending"}


def _table(rows: Sequence[Mapping[str, Any]], columns: Sequence[str]) -> str:
    def cell(value: Any) -> str:
        if value is None:
            return "-"
        return f"{value:.4g}" if isinstance(value, float) else str(value)[:40]

    lines = [list(columns), *([cell(row.get(name)) for name in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
