"""Chooses code by the chip that a program is lowered for, where `lax.platform_dependent` knows only the platform."""

from __future__ import annotations

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import batching, mlir

from ..hardware import Chip, chip_with_capability


@dataclasses.dataclass(frozen=True)
class Target:
    """What is known of the hardware while a program is lowered.

    Attributes:
      platform: JAX's name for it, such as `"cuda"` or `"tpu"`.
      card: an NVIDIA card's entry in the table. It is the unknown chip on other platforms, and in an export, which must
        run on any card. A program that is lowered for CUDA with no card in sight is shown as the newest would get it.
      devices: how many the compiler may split an array over.
    """

    platform: str
    card: Chip
    devices: int


@functools.cache
def cpu_multiplies_bfloat16() -> bool:
    """Whether this CPU has bfloat16 instructions that XLA uses well. Elsewhere, float32 copies are faster.

    Before JAX 0.12, XLA also compiles bfloat16 matmuls in layouts that it then can't run.
    """
    features = Path("/proc/cpuinfo")
    if jax.__version_info__ < (0, 12) or not features.exists():
        return False
    return re.search(r"\b(avx512_|amx_)?bf16\b", features.read_text()) is not None


Function = Callable[..., jax.Array]
Condition = Callable[[Target], bool]


def specialize(usual: Function, exceptions: Mapping[Condition, Function], *operands: Any) -> jax.Array:
    """`usual(*operands)`, unless the chip meets an exception's condition. The first that it meets is used instead.

    All the functions must return the same type. Only the chosen one is lowered, so a chip never sees what it lacks.
    """
    traces = [jax.make_jaxpr(function)(*operands) for function in (usual, *exceptions.values())]
    # What the functions close over may be tracers, so those become operands too.
    constants = [constant for trace in traces for constant in trace.consts]
    if constants:
        traces = _taking_constants(traces, constants, jax.tree.leaves(operands))
    others = _Exceptions(tuple(exceptions), tuple(traces[1:]))
    return _specialize_p.bind(*constants, *jax.tree.leaves(operands), usual=traces[0], exceptions=others)


def _taking_constants(traces: Sequence[ClosedJaxpr], constants: list[Any], operands: Any) -> list[ClosedJaxpr]:
    """The same traces, each with all of their constants as its first arguments."""

    def evaluate(trace: ClosedJaxpr, start: int, constants: list[Any], operands: Any) -> jax.Array:
        return jax.core.eval_jaxpr(trace.jaxpr, constants[start : start + len(trace.consts)], *operands)[0]

    opened, start = [], 0
    for trace in traces:
        opened.append(jax.make_jaxpr(functools.partial(evaluate, trace, start))(constants, operands))
        start += len(trace.consts)
    return opened


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Exceptions:
    """In one object, so that a printed or searched jaxpr shows each operation once."""

    conditions: tuple[Condition, ...]
    traces: tuple[ClosedJaxpr, ...]

    def __repr__(self) -> str:
        return str(len(self.traces))

    def items(self) -> list[tuple[Condition, ClosedJaxpr]]:
        return list(zip(self.conditions, self.traces, strict=True))


def _as_function(trace: ClosedJaxpr) -> Function:
    return lambda *operands: jaxpr_as_fun(trace)(*operands)[0]


def _capability(context: mlir.LoweringRuleContext) -> float:
    if context.is_forward_compat():
        return 0.0
    backend = context.module_context.backend
    if backend is None or backend.platform not in ("cuda", "gpu"):
        return math.inf
    return float(backend.devices()[0].compute_capability)


def _device_count(context: mlir.LoweringRuleContext) -> int:
    axes: Any = context.module_context.axis_context
    if hasattr(axes, "manual_axes"):  # inside `shard_map`, whose own axes have split the arrays already
        return math.prod(size for name, size in axes.mesh.shape.items() if name not in axes.manual_axes)
    return getattr(axes, "num_devices", 1)


def _lower(
    platform: str, context: mlir.LoweringRuleContext, *operands: Any, usual: ClosedJaxpr, exceptions: _Exceptions
) -> Any:
    card = chip_with_capability(_capability(context) if platform == "cuda" else 0.0)
    target = Target(platform, card, _device_count(context))
    chosen = next((trace for applies, trace in exceptions.items() if applies(target)), usual)
    return mlir.lower_fun(_as_function(chosen), multiple_results=False)(context, *operands)


def _batch(operands: Any, axes: Any, *, usual: ClosedJaxpr, exceptions: _Exceptions) -> tuple[jax.Array, int]:
    def mapped(trace: ClosedJaxpr) -> Function:
        return jax.vmap(_as_function(trace), in_axes=tuple(axes))

    return specialize(mapped(usual), {applies: mapped(trace) for applies, trace in exceptions.items()}, *operands), 0


def _evaluate(*operands: Any, **params: Any) -> jax.Array:
    return jax.jit(functools.partial(_specialize_p.bind, **params))(*operands)


_specialize_p = Primitive("scaled_training_specialize")
_specialize_p.def_impl(_evaluate)
_specialize_p.def_abstract_eval(lambda *operands, usual, exceptions: usual.out_avals[0])
batching.primitive_batchers[_specialize_p] = _batch
mlir.register_lowering(_specialize_p, functools.partial(_lower, "other"))
for _platform in ("cpu", "cuda", "rocm", "tpu"):
    mlir.register_lowering(_specialize_p, functools.partial(_lower, _platform), platform=_platform)
