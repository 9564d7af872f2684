"""Measures contenders against float32, interleaved in one process so that they share the machine's moods."""

from __future__ import annotations

import dataclasses
import statistics
import time
from collections.abc import Sequence
from typing import Any

import jax

from .contenders import BASELINE, CONTENDERS, failure
from .workloads import Workload


@dataclasses.dataclass
class Entry:
    """One contender's compiled step, and its measurements."""

    name: str
    state: Any
    step: Any
    compile_seconds: float
    state_bytes: int
    step_bytes: int
    seconds: list[float] = dataclasses.field(default_factory=list)

    def time_steps(self, batch: Any, count: int) -> float:
        """Seconds per step. One step goes first, untimed, to bring this contender's state into the cache."""
        self.state, _ = jax.block_until_ready(self.step(self.state, batch))
        start = time.perf_counter()
        for _ in range(count):
            self.state, _ = self.step(self.state, batch)
        jax.block_until_ready(self.state)
        return (time.perf_counter() - start) / count

    def time_over(self, other: Entry) -> float:
        """The median over the rounds of the ratio."""
        return statistics.median(a / b for a, b in zip(self.seconds, other.seconds, strict=True))


def prepare(name: str, workload: Workload, batch: Any) -> Entry:
    state, step = CONTENDERS[name](workload.model, batch[0])
    jax.block_until_ready(state)
    jax.clear_caches()  # or later contenders would reuse the first one's traces
    start = time.perf_counter()
    compiled = jax.jit(step, donate_argnums=0).lower(state, batch).compile()
    compile_seconds = time.perf_counter() - start
    memory: Any = compiled.memory_analysis()
    state_bytes = sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(state))
    step_bytes = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    return Entry(name, state, compiled, compile_seconds, state_bytes, step_bytes)


def take_turns(entries: list[Entry], batch: Any, rounds: int, count: int) -> None:
    """Gives each entry one time for each round, in which it takes `count` steps."""
    for entry in entries:
        entry.seconds.clear()
    for number in range(rounds):
        first = number % len(entries)
        for entry in entries[first:] + entries[:first]:
            entry.seconds.append(entry.time_steps(batch, count))


def compare(workload: Workload, names: Sequence[str], rounds: int, turn_seconds: float) -> list[dict[str, Any]]:
    """A row for each contender, float32 first. `time` is the median over rounds of its ratio to float32."""
    batch = workload.batch()
    baseline = prepare(BASELINE, workload, batch)
    count = max(1, round(turn_seconds / baseline.time_steps(batch, 1)))
    entries, failures = [baseline], []
    for name in dict.fromkeys(names):
        if name == BASELINE:
            continue
        try:
            entry = prepare(name, workload, batch)
            entry.time_steps(batch, 1)
            entries.append(entry)
        except Exception as error:
            failures.append(failure(name, error))

    take_turns(entries, batch, rounds, count)
    parameters = sum(leaf.size for leaf in jax.tree.leaves(baseline.state.params))
    return [_row(entry, baseline, parameters) for entry in entries] + failures


def _row(entry: Entry, baseline: Entry, parameters: int) -> dict[str, Any]:
    return {
        "contender": entry.name,
        "step_ms": 1e3 * statistics.median(entry.seconds),
        "time": entry.time_over(baseline),
        "compile_s": entry.compile_seconds,
        "compile": entry.compile_seconds / baseline.compile_seconds,
        "state_bytes_per_param": entry.state_bytes / parameters,
        "step_mb": entry.step_bytes / 1e6,
        "memory": entry.step_bytes / baseline.step_bytes,
    }
