"""Compiles contenders for an H100, and compares them with bfloat16 mixed precision."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from ..contenders import CONTENDERS, MIXED_PRECISION, failure
from ..workloads import Workload
from .hlo import read_entry
from .roofline import kernels
from .target import compile_step


def compare(device: Any, workload: Workload, names: Sequence[str]) -> Iterator[dict[str, Any]]:
    """A row for each contender, as it is compiled. Mixed precision comes first."""
    baseline = _figures(device, workload, MIXED_PRECISION)
    for name in dict.fromkeys([MIXED_PRECISION, *names]):
        try:
            row = baseline if name == MIXED_PRECISION else _figures(device, workload, name)
        except Exception as error:
            yield failure(name, error)
            continue
        ratios = {"time": "modelled_ms", "temporaries": "temporaries_gb", "compile": "compile_s"}
        yield {"contender": name, **row, **{ratio: row[key] / baseline[key] for ratio, key in ratios.items()}}


def _figures(device: Any, workload: Workload, name: str) -> dict[str, Any]:
    steps = []

    def create() -> tuple[Any, Any]:
        batch = workload.batch()
        state, step = CONTENDERS[name](workload.model, batch[0])
        steps.append(step)
        return state, batch

    state, batch = jax.eval_shape(create)
    jax.clear_caches()  # or later contenders would reuse the first one's traces
    start = time.process_time()
    compiled = compile_step(device, steps[0], state, batch)
    compile_seconds = time.process_time() - start
    priced, memory = list(kernels(read_entry(compiled.as_text()))), compiled.memory_analysis()
    return {
        "modelled_ms": 1e3 * sum(kernel.seconds for kernel in priced),
        "matmul_ms": 1e3 * sum(kernel.seconds for kernel in priced if kernel.operations),
        "state_gb": memory.argument_size_in_bytes / 1e9,
        "temporaries_gb": memory.temp_size_in_bytes / 1e9,
        "compile_s": compile_seconds,
        "kernels": sorted(priced, key=lambda kernel: -kernel.seconds),
    }
