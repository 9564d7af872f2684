"""What an optimizer does with its state and with non-finite gradients, read from a trace of its update."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from ..core.paths import Path
from ..transform.flow import Flow
from ..transform.program import Node, Program
from ..transform.registry import Trait
from ..transform.trace import flatten_with_constants
from . import decay
from .moments import Slot, map_state


def _traced(function: Callable[..., Any], *args: Any) -> tuple[Program, decay.Numbers] | None:
    try:
        program, constants = flatten_with_constants(jax.make_jaxpr(function)(*args))
    except Exception:  # It needs arguments that only its caller has. A real fault shows when the update itself runs.
        return None
    return program, decay.scalar_constants(constants)


def looks_for_non_finite(update: Callable[[], Any]) -> bool:
    """Whether it tests for NaN or infinity, as `optax.zero_nans` and `optax.apply_if_finite` do."""
    traced = _traced(update)
    return traced is not None and any(
        step.has(Trait.FINDS_NON_FINITE) or (step.has(Trait.EQUALS) and step.inputs[0] is step.inputs[1])
        for step in traced[0].all_steps()
    )


def least_bits(tx: optax.GradientTransformationExtraArgs, params: Any) -> dict[Path, int | None]:
    """How many bits each moment needs, by its path in the state. A type's name doesn't tell: Yogi uses Adam's.

    It is None for a moment whose type the optimizer has chosen itself, as Adam does with a `mu_dtype`.
    """
    initial, state = jax.make_jaxpr(lambda: tx.init(params), return_shape=True)()
    slots, leaves = list[Slot](), jax.tree.leaves(state)
    map_state(lambda slot, leaf: slots.extend([slot] * len(jax.tree.leaves(leaf))), state)

    def new_state(state: Any, params: Any) -> Any:
        # These are the extra arguments that Optax's own transforms take, such as its line searches.
        return tx.update(params, state, params, value=0.0, grad=params, value_fn=_stand_in_loss)[1]

    moments = [index for index, slot in enumerate(slots) if slot.order is not None]
    traced = _traced(new_state, state, params) if moments else None
    if traced is None or len(traced[0].outputs) != len(slots):  # Nothing is then known to be an average.
        bits = dict.fromkeys(moments, 32)
    else:
        bits = _bits_by_use(*traced, _initial_numbers(initial), slots)
    return {slots[i].path: bits[i] if leaves[i].dtype == jnp.float32 else None for i in moments}


def _stand_in_loss(params: Any) -> jax.Array:
    return optax.tree.norm(params, squared=True)


def _initial_numbers(init: Any) -> dict[int, float]:
    """The state's scalars that start at a known value, by their index among its leaves."""
    program, constants = flatten_with_constants(init)
    numbers = decay.evaluate(Flow.of(program), decay.scalar_constants(constants))
    return {index: numbers[node] for index, node in enumerate(program.outputs) if node in numbers and not node.shape}


def _known_numbers(program: Program, flow: Flow, constants: decay.Numbers, initial: dict[int, float]) -> decay.Numbers:
    """An injected hyperparameter is a scalar of the state that the update leaves as it is."""
    numbers = decay.evaluate(flow, constants | {program.inputs[index]: x for index, x in initial.items()})
    steady = {index: x for index, x in initial.items() if numbers.get(program.outputs[index]) == x}
    if len(steady) < len(initial):
        return _known_numbers(program, flow, constants, steady)
    return decay.with_interpolation_weights(flow, numbers)


def _bits_by_use(
    program: Program, constants: decay.Numbers, initial: dict[int, float], slots: Sequence[Slot]
) -> dict[int, int]:
    """What isn't a decaying average keeps its rounding errors, and needs 32 bits. What amplifies them needs 16.

    A matmul does so, as in Muon. So does a second moment that is computed from the first, as in AdaBelief.
    """
    flow, old, new = Flow.of(program), program.inputs, program.outputs
    numbers = _known_numbers(program, flow, constants, initial)
    position = {step: index for index, step in enumerate(flow.steps)}
    matmul_operands = [node for step in flow.products if step.result.size > 1 for node in step.factors]
    amplified = flow.upstream(matmul_operands, lambda _, operand: operand.size > 1)
    first_moments = {index: slot.owner for index, slot in enumerate(slots) if slot.order == 1}

    def is_average(index: int, sources: set[Node]) -> bool:
        path = flow.downstream([old[index]], lambda step, _: not sources.isdisjoint(step.outputs))
        steps = sorted({flow.maker[node] for node in path - {old[index]}}, key=position.__getitem__)
        return decay.decays(steps, old[index], new[index], numbers)

    averages = {}
    for index, slot in enumerate(slots):
        if slot.order is not None:
            sources = flow.upstream([new[index]])
            averages[index] = is_average(index, sources)
            if slot.order == 2:
                amplified |= {old[i] for i, owner in first_moments.items() if owner == slot.owner} & sources
    bits_if_average = {index: 16 if old[index] in amplified else 0 for index in averages}
    return {index: bits_if_average[index] if average else 32 for index, average in averages.items()}
