"""Rewrites of a traced program that change no value, and give the later passes less to trip over."""

import collections

import jax.numpy as jnp
from jax.extend.core import primitives

from .flow import Flow
from .program import Node, Program, Scan, Step
from .registry import Family, Trait


def simplified(program: Program) -> Program:
    program = _without_zero_gradients(program)
    for each in [program, *(inner for step in program.all_steps() for inner in step.programs)]:
        _merge_transposes(each)
        each.steps = [single for step in each.steps for single in _one_transfer_each(step)]
    return program


def _one_transfer_each(step: Step) -> list[Step]:
    """`device_put` takes a whole tree at once, with each of its parameters once for each array."""
    if not step.has(Trait.TRANSFERS):
        return [step]
    singles = []
    for index, (operand, result) in enumerate(zip(step.inputs, step.outputs, strict=True)):
        params = {key: values[index : index + 1] for key, values in step.params.items()}
        singles.append(step.replace(params=params, inputs=[operand], outputs=[result]))
    return singles


def _merge_transposes(program: Program) -> None:
    """XLA transposes a matmul's result for free, but only if no quantization comes in between."""
    readers = collections.Counter(program.outputs)
    for step in program.steps:
        readers.update(step.reads())
    matmuls: dict[Node, Step] = {}
    kept = []
    for step in program.steps:
        primitive = step.origin.primitive
        if primitive is primitives.dot_general_p and readers[step.result] == 1:
            matmuls[step.result] = step
        if primitive is primitives.transpose_p and step.inputs[0] in matmuls:
            matmul = matmuls[step.inputs[0]]
            matmul.permutation = step.params["permutation"]
            matmul.outputs = step.outputs
        else:
            kept.append(step)
    program.steps = kept


def _without_zero_gradients(program: Program) -> Program:
    """JAX differentiates every carry of a scan. One that is only logged gets a gradient of zeros, and that is added.

    Leaving it out is what JAX does elsewhere. Otherwise the true gradient would depend on the logged value.
    """
    if not any(isinstance(step, Scan) and step.place.is_backward for step in program.all_steps()):
        return program
    flow = Flow.of(program)
    zeros = _find_zeros(flow)
    others: dict[Node, Node] = {}
    for step in flow.steps:
        if step.origin.primitive is primitives.add_jaxvals_p:
            terms = [others.get(node, node) for node in step.inputs if node not in zeros]
            if len(terms) == 1:
                others[step.result] = terms[0]
    return program.reading(others) if others else program


def _find_zeros(flow: Flow) -> set[Node]:
    """Takes all that a zero reaches for zero, then strikes out what isn't. So a carry that stays zero is found."""
    literals = {node for step in flow.steps for node in step.inputs if node.is_zero}
    zeros = flow.downstream(literals, lambda step, _: step.place.is_backward or step.is_move)
    while True:
        count = len(zeros)
        for step in flow.steps:
            if not zeros.isdisjoint(step.outputs) and not _gives_zeros(step, zeros):
                zeros.difference_update(step.outputs)
        if len(zeros) == count:
            return zeros


def _gives_zeros(step: Step, zeros: set[Node]) -> bool:
    are_zero = [node in zeros for node in step.inputs if node.has_type(jnp.inexact)]
    if step.is_product or step.has(Trait.MULTIPLIES):
        return any(are_zero)
    if step.has(Trait.DIVIDES):
        return step.inputs[0] in zeros
    is_linear = step.family in (Family.MOVES, Family.SELECTS, Family.REDUCES) or step.has(Trait.ADDS | Trait.CASTS)
    return is_linear and all(are_zero)
