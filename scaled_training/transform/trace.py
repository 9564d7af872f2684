"""The first pass: from a function to a flat program, in the user's own types.

Plain calls are inlined, so that later passes see through `jnp.where`, `softmax` and other jitted helpers. That drops
custom derivative rules, which is safe because `autoscale` runs after differentiation and refuses any more of it.
"""

import collections
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal

from ..core.tracing import markers, views
from .boundary import Arguments, Results
from .compat import CALL_PARAMS, open_jaxpr, scan_counts
from .program import Node, Place, Program, Step

_RECOMPUTED = "rematted_computation"


def trace(fn: Callable[..., Any], arguments: Arguments) -> tuple[Program, Results]:
    """Stored parameters look like float32, unless the function needs the 16-bit types that they were made in."""
    origins = [leaf.layout.origin for leaf in arguments.leaves]
    try:
        return _trace(fn, arguments, [None] * len(origins))
    except (TypeError, ValueError, NotImplementedError):
        if not any(origins):
            raise
    return _trace(fn, arguments, origins)


def _trace(fn: Callable[..., Any], arguments: Arguments, types: Sequence[str | None]) -> tuple[Program, Results]:
    results: list[Results] = []

    @functools.wraps(fn, updated=())
    def flat(*arrays: Any) -> list[Any]:
        args, kwargs = arguments.rebuild(
            list(map(views.view, arrays, types, (x.layout.frozen for x in arguments.leaves)))
        )
        results.append(Results(fn(*args, **kwargs)))
        return list(map(views.source, results[0].arrays))

    del flat.__wrapped__  # JAX would name the flat arguments after `fn`'s
    # JAX writes the process-wide precision into every matmul, where it would read as a request.
    with markers.tracing_for_autoscale(), jax.default_matmul_precision(None), views.tracking():
        return flatten(jax.make_jaxpr(flat)(*arguments.avals())), results[0]


def flatten(jaxpr: Any, outer_names: str = "", captured: Sequence[Node] = ()) -> Program:
    """`captured` stand for the jaxpr's first inputs."""
    inputs = [Node(var.aval) for var in open_jaxpr(jaxpr)[0].invars[len(captured) :]]
    steps: list[Step] = []
    outputs = _inline(jaxpr, [*captured, *inputs], source_info_util.new_name_stack(), outer_names, (), steps)
    return Program(inputs, _fold_transposes(steps, outputs), outputs)


def _inline(closed: Any, inputs: list[Node], stack: Any, outer_names: str, callers: Any, steps: Any) -> list[Node]:
    jaxpr, consts = open_jaxpr(closed)
    nodes = {var: Node(var.aval, const) for var, const in zip(jaxpr.constvars, consts, strict=True)}
    nodes.update(zip(jaxpr.invars, inputs, strict=True))

    def node(atom: Any) -> Node:
        return Node(atom.aval, atom.val, is_literal=True) if isinstance(atom, Literal) else nodes[atom]

    for eqn in jaxpr.eqns:
        name, operands, own = eqn.primitive.name, [node(x) for x in eqn.invars], stack + eqn.source_info.name_stack
        if _is_plain_call(eqn):
            callee = next(eqn.params[key] for key in CALL_PARAMS[name] if key in eqn.params)
            results = _inline(callee, operands, own, outer_names, (eqn, *callers), steps)
        else:
            names, results = f"{outer_names}/{own}", [Node(var.aval) for var in eqn.outvars]
            params = {**eqn.params, "carries": scan_counts(eqn.params)[1]} if name == "scan" else eqn.params
            operands, programs = _subprograms(eqn, operands, names)
            steps.append(Step(name, params, operands, results, programs, eqn, callers, own, _place(names)))
        nodes.update(zip(eqn.outvars, results, strict=True))
    return [node(atom) for atom in jaxpr.outvars]


def _is_plain_call(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name == "jit":
        shardings = (*eqn.params["in_shardings"], *eqn.params["out_shardings"])
        return not any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
    if eqn.primitive.name == "remat2":
        return not eqn.params["differentiated"]
    return eqn.primitive.name in CALL_PARAMS


def _subprograms(eqn: JaxprEqn, operands: list[Node], names: str) -> tuple[list[Node], list[Program]]:
    """The operands that are not captured, and the sub-programs."""
    name, params = eqn.primitive.name, eqn.params
    if name == "while":
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        consts = {"cond_jaxpr": operands[:first], "body_jaxpr": operands[first:second]}
        return operands[second:], [flatten(params[key], names, nodes) for key, nodes in consts.items()]
    if name == "cond":
        return operands, [flatten(branch, names) for branch in params["branches"]]
    if name in ("scan", "remat2", "jit", "shard_map"):
        count = scan_counts(params)[0] if name == "scan" else len(operands) * (name == "remat2")
        return operands[count:], [flatten(params["jaxpr"], names, operands[:count])]
    return operands, []


@functools.lru_cache(maxsize=4096)
def _place(stack: str) -> Place:
    hidden = ("", _RECOMPUTED, markers.STRICT_SCOPE)
    names = [name for name in re.sub(r"\w+\(|\)", "", stack).split("/") if name not in hidden]
    scope, is_explicit = next(filter(None, map(markers.read_scope, reversed(names))), (None, False))
    return Place(
        layer=tuple(name for name in names if not markers.read_scope(name) and "->" not in name),  # einsum's own name
        is_backward=stack.rfind("transpose(") > stack.rfind(_RECOMPUTED),
        is_differentiated="jvp(" in stack,
        is_strict=markers.STRICT_SCOPE in stack,
        scope=scope,
        scope_is_explicit=is_explicit,
    )


def _fold_transposes(steps: list[Step], outputs: list[Node]) -> list[Step]:
    """XLA transposes a matmul's result for free, but only if no rounding comes in between."""
    readers = collections.Counter([*outputs, *(node for step in steps for node in step.reads())])
    matmuls = {step.outputs[0]: step for step in steps if step.name == "dot_general"}
    kept = []
    for step in steps:
        if step.name == "transpose" and step.inputs[0] in matmuls and readers[step.inputs[0]] == 1:
            matmul = matmuls[step.inputs[0]]
            matmul.permutation, matmul.outputs = step.params["permutation"], step.outputs
        else:
            kept.append(step)
    return kept
