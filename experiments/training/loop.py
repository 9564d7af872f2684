"""The training loop: steps, logs, checkpoints, and the two ways of stopping early."""

import collections
import contextlib
import dataclasses
import math
import sys
import time
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import jax
from tqdm import tqdm

import scaled_training as st

from ..errors import Interrupted
from ..processes import is_primary, on_primary, say
from ..workdir.checkpoints import Checkpoints
from ..workdir.logs import Logs
from ..workdir.run_folder import RunFolder
from ..workdir.signals import caught_signals
from ..workdir.tensors import log2_scales
from .state import State
from .steps import Steps

T = TypeVar("T")

# The host runs up to twice this many steps ahead: enough to keep the devices busy, few enough to stop promptly.
_STEPS_AHEAD = 4


@dataclasses.dataclass
class Progress:
    """The loop's own state, which a checkpoint holds beside the arrays."""

    step: int = 0
    nonfinite_streak: int = 0
    # The training metrics since the last log line. A sum that is not finite is saved as None.
    summed_steps: int = 0
    sums: dict[str, float | None] = dataclasses.field(default_factory=dict)
    evaluated_step: int | None = None
    test_metrics: dict[str, float | None] = dataclasses.field(default_factory=dict)
    # For a task that keeps its best checkpoint: the `test_loss` before the first step, and the lowest since.
    initial_loss: float | None = None
    best_loss: float | None = None
    best_step: int | None = None
    # Under the policy `auto`: what it chose on each chip that the run came to.
    auto: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    def note_chip(self, policy: st.Policy) -> None:
        if not self.auto or self.auto[-1]["chip"] != policy.tuned_for:
            self.auto.append({"from_step": self.step, "chip": policy.tuned_for, "operands": str(policy.operands)})

    def rank(self, test_loss: float) -> None:
        if self.step == 0:
            self.initial_loss = test_loss
        elif not self.nonfinite_streak and test_loss < (math.inf if self.best_loss is None else self.best_loss):
            self.best_loss, self.best_step = test_loss, self.step

    def add(self, metrics: dict[str, Any]) -> None:
        self.nonfinite_streak = 0 if metrics.pop("finite") else self.nonfinite_streak + 1
        self.summed_steps += 1
        for name, value in metrics.items():
            total = self.sums.get(name, 0.0)
            self.sums[name] = None if total is None else total + float(value)

    def take_means(self) -> dict[str, float]:
        sums, count = self.sums, self.summed_steps
        self.sums, self.summed_steps = {}, 0
        return {f"train_{name}": math.nan if total is None else total / count for name, total in sums.items()}


class Loop:
    """Owns the state, so that each step can reuse its memory. Every process runs the same calls in the same order."""

    def __init__(self, steps: Steps, checkpoints: Checkpoints, state: State, progress: Progress) -> None:
        self.state = state
        self.progress = progress
        self._steps = steps
        self._task = steps.task
        self._config = steps.task.config
        self._checkpoints = checkpoints
        self._saved_step = progress.step
        self._in_flight: list[dict[str, jax.Array]] = []
        self._signal_vote: jax.Array | int = 0
        self._logs: Logs
        self._folder: RunFolder
        self._restart_clock()

    def run(self, folder: RunFolder) -> bool:
        """Trains to the last step, and returns whether the run stayed finite. Raises Interrupted on a signal."""
        self._folder, step = folder, self.progress.step
        on_primary(lambda: setattr(self, "_logs", Logs(folder.logs, first_step=step and step + 1)))
        with contextlib.closing(self._logs) if is_primary() else contextlib.nullcontext():
            return self._train()

    def _train(self) -> bool:
        start, total = self.progress.step, self._task.total_steps
        if self._task.policy and self._task.policy.tuned_for and (start == 0 or start < total):
            self.progress.note_chip(self._task.policy)
        if start == 0 and (self._task.evaluate_first or total == 0):
            self._log(evaluate=True)
        if start < total:
            train_step = self._steps.compile_train_step(self.state, self._steps.train_batch(start))
            with (
                caught_signals() as signals,
                self._checkpoints.saving(),
                contextlib.closing(_prefetched(self._steps.train_batch, range(start, total))) as batches,
                _progress_bar(start, total) as bar,
            ):
                self._restart_clock()
                for batch in batches:
                    self.state, metrics = train_step(self.state, batch)
                    self._in_flight.append(metrics)
                    self.progress.step += 1
                    bar.update()
                    self._log_and_save(bar)
                    if self._diverged():
                        if self.progress.summed_steps:
                            self._log(evaluate=False)
                        return False
                    self._stop_on_signal(signals)
        loss = self.progress.test_metrics["test_loss"]
        return loss is not None and math.isfinite(loss)

    def _log_and_save(self, bar: tqdm) -> None:
        step = self.progress.step
        last = step == self._task.total_steps
        evaluate = last or _due(step, self._task.eval_every_steps)
        if evaluate or _due(step, self._config.log_every_steps):
            bar.set_postfix(loss=f"{self._log(evaluate)['train_loss']:.4g}", refresh=False)
        if last or _due(step, self._config.checkpoint_every_steps) or step == self.progress.best_step:
            self._collect()
            # A run that is going non-finite must not push out the checkpoints from before.
            if not self._diverged() and (last or not self.progress.nonfinite_streak):
                self._save()

    def _diverged(self) -> bool:
        # A run shorter than the limit has diverged if no step of it was finite.
        return self.progress.nonfinite_streak >= min(self._config.max_nonfinite_steps, self._task.total_steps)

    def _stop_on_signal(self, signals: list[int]) -> None:
        number = signals[0] if signals else 0
        sync_point = self.progress.step % _STEPS_AHEAD == 0
        if sync_point and len(self._in_flight) > _STEPS_AHEAD:
            jax.block_until_ready(self._in_flight[-1 - _STEPS_AHEAD])
        if jax.process_count() > 1:
            if not sync_point:
                return
            # All must stop at the same step, whichever got the signal. Reading the previous vote stalls nothing.
            number, self._signal_vote = int(self._signal_vote), self._steps.devices.largest(number)
        if number:
            self._save()
            message = f"Stopped at step {self.progress.step} and saved a checkpoint. Rerun the same command to resume."
            raise Interrupted(message, number)

    def _collect(self) -> None:
        """Waits for the steps in flight, and takes their metrics."""
        for metrics in jax.device_get(self._in_flight):
            self.progress.add(metrics)
        self._in_flight = []

    def _log(self, evaluate: bool) -> dict[str, float]:
        self._collect()
        step, task = self.progress.step, self._task
        metrics = {"epoch": step * task.epochs_per_step} if task.epochs_per_step else {}
        metrics |= self.progress.take_means()
        if step > self._clock_step:
            units = (step - self._clock_step) * self._config.batch_size * task.units_per_example
            metrics[f"{task.speed_unit}_per_second"] = units / (time.perf_counter() - self._clock)
        metrics["skipped_steps"] = int(self.state.skipped_steps)
        if evaluate:
            test_metrics = self._steps.evaluate(self.state)
            self.progress.evaluated_step, self.progress.test_metrics = step, dict(test_metrics)
            if task.keeps_best:
                self.progress.rank(test_metrics["test_loss"])
            metrics |= test_metrics
            say(
                f"step {step}: " + ", ".join(f"{name} {value:,.{_decimals(value)}f}" for name, value in metrics.items())
            )
        scales = log2_scales(self.state.arrays())
        labels = {"chip": self.progress.auto[-1]["chip"]} if self.progress.auto else {}
        on_primary(lambda: self._logs.write(step, metrics, labels, scales))
        self._restart_clock()
        return metrics

    def _save(self) -> None:
        if self._saved_step == self.progress.step:
            return
        self._collect()
        on_primary(lambda: self._logs.sync())
        on_primary(self._folder.publish)
        info = {"data_fingerprint": self._task.data_fingerprint, "progress": dataclasses.asdict(self.progress)}
        self._checkpoints.save(self.progress.step, self.state.arrays(), info)
        self._saved_step = self.progress.step
        self._restart_clock()

    def _restart_clock(self) -> None:
        """Speed counts training alone: not compiling, evaluating or saving."""
        self._clock, self._clock_step = time.perf_counter(), self.progress.step


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def _decimals(value: float) -> int:
    if isinstance(value, int) or abs(value) >= 1000:
        return 0
    return 1 if abs(value) >= 100 else 4


def _progress_bar(start: int, total: int) -> tqdm:
    in_a_file = {"mininterval": 30, "maxinterval": 60, "bar_format": "{l_bar}{bar}{r_bar}\n"}
    options = {} if sys.stderr.isatty() else in_a_file
    return tqdm(initial=start, total=total, unit="step", disable=not is_primary(), **options)


def _prefetched(make: Callable[[int], T], steps: Iterable[int]) -> Generator[T, None, None]:
    """`make(step)` for each step, computed two ahead in another thread."""
    with ThreadPoolExecutor(1) as pool:
        queue: collections.deque[Future[T]] = collections.deque()
        for step in steps:
            queue.append(pool.submit(make, step))
            if len(queue) > 2:
                yield queue.popleft().result()
        while queue:
            yield queue.popleft().result()
