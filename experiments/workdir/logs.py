"""A run's history: metrics.jsonl, scales.jsonl and TensorBoard events."""

import contextlib
import json
import time
from pathlib import Path
from typing import Any

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import RecordWriter

from .files import sync, to_json, write_text

METRICS = "metrics.jsonl"
SCALES = "scales.jsonl"


class Logs:
    """Appends to the logs, after dropping what a killed run wrote from `first_step` on."""

    def __init__(self, folder: Path, first_step: int) -> None:
        self._folder = folder
        for path in (folder / METRICS, folder / SCALES):
            write_text(path, "".join(to_json(row) + "\n" for row in read_rows(path) if row["step"] < first_step))
        # Earlier files stay, as TensorBoard may be reading one. START makes it drop their later steps, but it skips
        # the first that it sees. tensorboardX's SummaryWriter is not used: it can lose queued events on a flush.
        self._events = RecordWriter(str(folder / f"events.out.tfevents.{time.time():.6f}.scaled-training"))
        self._add_event(file_version="brain.Event:2")
        for _ in range(2):
            self._add_event(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def write(self, step: int, metrics: dict[str, float], labels: dict[str, str], log2_scales: dict[str, int]) -> None:
        self._add_row(METRICS, {"step": step, **labels, **metrics})
        if log2_scales:
            self._add_row(SCALES, {"step": step, "log2_scale": log2_scales})
        scalars = {**metrics, **{f"log2_scale/{name}": value for name, value in log2_scales.items()}}
        self._add_event(step=step, summary=Summary(value=[{"tag": t, "simple_value": x} for t, x in scalars.items()]))

    def sync(self) -> None:
        """Called before a checkpoint, so that a power cut can't leave a gap in the logs behind it."""
        for name in (METRICS, SCALES):
            sync(self._folder / name)

    def close(self) -> None:
        self._events.close()

    def _add_row(self, name: str, row: dict[str, Any]) -> None:
        with (self._folder / name).open("a", encoding="utf-8", newline="") as file:
            file.write(to_json(row) + "\n")

    def _add_event(self, **fields: Any) -> None:
        self._events.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._events.flush()


def read_rows(path: Path) -> list[dict[str, Any]]:
    """The objects of a .jsonl log, without a line that a crash cut short."""
    rows = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with contextlib.suppress(ValueError):
            rows.append(json.loads(line))
    return rows
