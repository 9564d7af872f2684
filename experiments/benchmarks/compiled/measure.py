"""Compiles contenders for a card, and compares them with bfloat16 mixed precision."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax

import scaled_training as st

from ..contenders import CONTENDERS, MIXED_PRECISION, failure, ours
from ..workloads import Workload
from .cards import Card, absent_mesh, compile_step
from .hlo import read_entry
from .roofline import kernels

_RATIOS = {"time": "modelled_ms", "temporaries": "temporaries_gb", "memory": "step_gb", "compile": "compile_s"}


def compare(card: Card, workload: Workload, names: Sequence[str]) -> Iterator[dict[str, Any]]:
    """A row for each contender, as it is compiled. Mixed precision comes first."""
    baseline = _figures(card, workload, MIXED_PRECISION)
    for name in dict.fromkeys([MIXED_PRECISION, *names]):
        try:
            row = baseline if name == MIXED_PRECISION else _figures(card, workload, name)
        except Exception as error:
            yield failure(name, error)
            continue
        yield {"contender": name, **row, **{ratio: row[key] / baseline[key] for ratio, key in _RATIOS.items()}}


def _figures(card: Card, workload: Workload, name: str) -> dict[str, Any]:
    mesh, steps = absent_mesh(card, workload.cards), []
    contender = functools.partial(ours, st.Policy.auto(card.kind)) if name == "auto" else CONTENDERS[name]
    model = workload.model.clone(mesh=mesh) if workload.cards > 1 else workload.model

    def create() -> tuple[Any, Any]:
        batch = workload.batch()
        state, step = contender(model, batch[0])
        steps.append(step)
        return state, batch

    state, batch = jax.eval_shape(create)
    jax.clear_caches()  # or later contenders would reuse the first one's traces
    start = time.process_time()
    compiled = compile_step(mesh, steps[0], state, batch)
    compile_seconds = time.process_time() - start
    priced, memory = list(kernels(read_entry(compiled.as_text()))), compiled.memory_analysis()
    return {
        "modelled_ms": 1e3 * sum(map(card.rates.seconds, priced)),
        "matmul_ms": 1e3 * sum(card.rates.seconds(kernel) for kernel in priced if kernel.operations),
        "state_gb": memory.argument_size_in_bytes / 1e9,
        "temporaries_gb": memory.temp_size_in_bytes / 1e9,
        "step_gb": (memory.argument_size_in_bytes + memory.temp_size_in_bytes) / 1e9,
        "sent_gb": sum(kernel.sent(mesh.size) for kernel in priced) / 1e9,
        "compile_s": compile_seconds,
        "kernels": sorted(priced, key=card.rates.seconds, reverse=True),
    }
