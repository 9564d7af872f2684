"""Times each contender beside mixed precision, and models the same compiled step."""

from __future__ import annotations

import statistics
import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ..compiled.cards import CARDS
from ..compiled.hlo import read_entry
from ..compiled.roofline import Rates, kernels
from ..contenders import MIXED_PRECISION, failure
from ..measure import Entry, prepare, take_turns
from ..workloads import Workload

_ROUNDS, _TURN_SECONDS = 5, 0.1
_MATMUL_TYPES = {"f32": jnp.float32, "bf16": jnp.bfloat16, "f16": jnp.float16, "f8": jnp.float8_e4m3fn, "s8": jnp.int8}


def compare(workload: Workload, rates: Rates | None, names: Sequence[str], deadline: float) -> Iterator[dict[str, Any]]:
    """A row for mixed precision, and for each contender that can start before the deadline, in `time.monotonic`.

    Only one contender is on the device at a time, and it takes turns with mixed precision.
    """
    batch = workload.batch()
    baseline = prepare(MIXED_PRECISION, workload, batch)
    count = max(1, round(_TURN_SECONDS / baseline.time_steps(batch, 1)))

    def measured(name: str) -> dict[str, Any]:
        entries = [baseline] if name == MIXED_PRECISION else [baseline, prepare(name, workload, batch)]
        take_turns(entries, batch, _ROUNDS, count)
        return _row(entries[-1], baseline, rates)

    for name in dict.fromkeys([MIXED_PRECISION, *names]):
        if time.monotonic() > deadline:
            return
        try:
            yield measured(name)
        except Exception as error:
            yield failure(name, error)


def _row(entry: Entry, baseline: Entry, rates: Rates | None) -> dict[str, Any]:
    row = {
        "contender": entry.name,
        "step_ms": 1e3 * statistics.median(entry.seconds),
        "time": entry.time_over(baseline),
        "peak_mb": entry.step_bytes / 1e6,
        "memory": entry.step_bytes / baseline.step_bytes,
    }
    if rates is None:
        return row | {"modelled_ms": None, "modelled": None}
    own, mixed = (sum(map(rates.seconds, kernels(read_entry(each.step.as_text())))) for each in (entry, baseline))
    return row | {"modelled_ms": 1e3 * own, "modelled": own / mixed}


def rates_of(device: Any) -> Rates | None:
    """A known card's are those of the published figures, so that the model is put to the test. Others are measured."""
    if device.platform == "tpu":  # The model can't read its compiled programs.
        return None
    for card in CARDS:
        if card.kind == device.device_kind:
            return card.rates
    size, entries = (512, 1 << 23) if device.platform == "cpu" else (8192, 1 << 27)
    operations = {name: _matmul_rate(dtype, size) for name, dtype in _MATMUL_TYPES.items()}
    operations |= {"f4": 2 * operations["f8"], "s32": operations["f32"]}  # a CPU may widen int8 to int32
    x = jnp.ones(entries, jnp.float32)
    return Rates(2 * x.nbytes / _least_seconds(jnp.negative, x), operations)


def _matmul_rate(dtype: Any, size: int) -> float:
    sums = jnp.int32 if dtype == jnp.int8 else jnp.float32
    x = jnp.ones((size, size), dtype)
    return 2 * size**3 / _least_seconds(lambda a, b: jnp.einsum("mk,nk", a, b, preferred_element_type=sums), x, x)


def _least_seconds(function: Callable[..., jax.Array], *arrays: jax.Array) -> float:
    compiled = jax.jit(function)
    return min(timeit.repeat(lambda: compiled(*arrays).block_until_ready(), number=1, repeat=6))
