"""The first pass: from a function to a flat program, in the user's own types.

Plain calls are inlined, so that later passes see through `jnp.where`, `softmax` and other jitted helpers. That drops
custom derivative rules, which is safe because `autoscale` runs after differentiation and refuses any more of it.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal

from ..core.tracing import markers, views
from .boundary import Arguments, Results
from .compat import ANNOTATING_CALLS, CALL_PARAMS, open_jaxpr, scan_counts
from .place import Place
from .program import Annotated, Checkpoint, Cond, Node, Origin, Program, Scan, ShardedJit, ShardMap, Step, While
from .simplify import simplified


@dataclasses.dataclass(frozen=True)
class Trace:
    """A program, and the arrays that only `emit` needs: the value of each of its constants."""

    program: Program
    constants: dict[Node, Any]
    results: Results


def trace(fn: Callable[..., Any], arguments: Arguments) -> Trace:
    """Stored parameters look like float32. A function that refuses that type sees the 16-bit ones that it made."""
    origins = [leaf.layout.origin for leaf in arguments.leaves]
    try:
        return _trace(fn, arguments, [None] * len(origins))
    except (TypeError, ValueError, NotImplementedError) as error:
        refuses_float32 = "float32" in str(error)
        if not (refuses_float32 and any(origins)):
            raise
    return _trace(fn, arguments, origins)


def _trace(fn: Callable[..., Any], arguments: Arguments, types: Sequence[str | None]) -> Trace:
    results: list[Results] = []

    @functools.wraps(fn, updated=())
    def flat(*arrays: Any) -> list[Any]:
        args, kwargs = arguments.shown(arrays, types)
        results.append(Results(fn(*args, **kwargs)))
        return list(map(views.source, results[0].arrays))

    del flat.__wrapped__  # JAX would name the flat arguments after `fn`'s
    # JAX writes the process-wide precision into every matmul, where it would read as a request.
    with markers.tracing_for_autoscale(), jax.default_matmul_precision(None), views.tracking(arguments.trains_scaled):
        jaxpr = jax.make_jaxpr(flat)(*arguments.avals())
    reader = _Reader()
    program = reader.program(jaxpr, Place())
    _check_fixed_shapes(program)
    return Trace(simplified(program), reader.constants, results[0])


def _check_fixed_shapes(program: Program) -> None:
    for node in [*program.inputs, *(node for step in program.all_steps() for node in step.outputs)]:
        if any(map(jax.export.is_symbolic_dim, node.shape)):
            raise ValueError(
                f"Shapes must be fixed under st.autoscale, whose plan depends on sizes, but one is {node.shape}. "
                "Export the function once for each batch size, or pad the batch to one size."
            )


def flatten(jaxpr: Any) -> Program:
    """A jaxpr as a program, to be analysed and not run."""
    return _Reader().program(jaxpr, Place())


def flatten_with_constants(jaxpr: Any) -> tuple[Program, dict[Node, Any]]:
    """The same, and the value of each of the program's constants."""
    reader = _Reader()
    return reader.program(jaxpr, Place()), reader.constants


@dataclasses.dataclass(frozen=True)
class _Caller:
    """Where a jaxpr is inlined: in which program's place, and inside which calls there."""

    place: Place
    name_stack: Any
    sources: tuple[source_info_util.SourceInfo, ...] = ()

    def entering(self, eqn: JaxprEqn) -> _Caller:
        name_stack = self.name_stack + eqn.source_info.name_stack
        return _Caller(self.place, name_stack, (eqn.source_info, *self.sources))


class _Reader:
    """Turns jaxprs into programs, and collects their constants."""

    def __init__(self) -> None:
        self.constants: dict[Node, Any] = {}
        self._constant_nodes: dict[tuple[int, Any], Node] = {}
        self._place_within = functools.cache(Place.within)

    def program(self, jaxpr: Any, place: Place, captured: Sequence[Node] = ()) -> Program:
        """`captured` stand for the jaxpr's first inputs."""
        own_inputs = open_jaxpr(jaxpr)[0].invars[len(captured) :]
        inputs = [Node(var.aval) for var in own_inputs]
        steps: list[Step] = []
        outputs = self._inline(jaxpr, [*captured, *inputs], _Caller(place, source_info_util.new_name_stack()), steps)
        return Program(inputs, steps, outputs)

    def _constant(self, aval: Any, value: Any, literal: complex | None = None) -> Node:
        """One node for an array, however often it is closed over."""
        key = id(value), aval
        if key not in self._constant_nodes:
            self._constant_nodes[key] = Node(aval, is_constant=True, literal=literal)
            self.constants[self._constant_nodes[key]] = value
        return self._constant_nodes[key]

    def _inline(self, closed: Any, inputs: list[Node], caller: _Caller, steps: list[Step]) -> list[Node]:
        """Appends the jaxpr's equations to `steps`, and returns its results."""
        jaxpr, consts = open_jaxpr(closed)
        nodes = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, value in zip(jaxpr.constvars, consts, strict=True):
            nodes[var] = self._constant(var.aval, value)

        def node_of(atom: Any) -> Node:
            if not isinstance(atom, Literal):
                return nodes[atom]
            number = None if np.ndim(atom.val) else np.asarray(atom.val).item()
            return self._constant(atom.aval, atom.val, number)

        for eqn in jaxpr.eqns:
            operands = [node_of(atom) for atom in eqn.invars]
            if _is_plain_call(eqn):
                results = self._inline(_callee(eqn), operands, caller.entering(eqn), steps)
            else:
                steps.append(self._step(eqn, operands, caller.entering(eqn)))
                results = steps[-1].outputs
            nodes.update(zip(eqn.outvars, results, strict=True))
        return [node_of(atom) for atom in jaxpr.outvars]

    def _step(self, eqn: JaxprEqn, operands: list[Node], here: _Caller) -> Step:
        result_types = tuple(var.aval for var in eqn.outvars)
        step = Step(
            name=eqn.primitive.name,
            params=eqn.params,
            inputs=operands,
            outputs=[Node(aval) for aval in result_types],
            origin=Origin(eqn.primitive, eqn.ctx, here.name_stack, here.sources, result_types, bool(eqn.effects)),
            place=self._place_within(here.place, here.name_stack),
        )
        if step.name not in _CALL_READERS:
            return step
        call = _CALL_READERS[step.name](step, lambda jaxpr, captured=(): self.program(jaxpr, step.place, captured))
        return call.replace(params={key: value for key, value in step.params.items() if key not in _JAXPR_PARAMS})


def _is_plain_call(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name == "jit":
        shardings = (*eqn.params["in_shardings"], *eqn.params["out_shardings"])
        return not any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
    if eqn.primitive.name == "remat2":
        return not eqn.params["differentiated"]
    return eqn.primitive.name in CALL_PARAMS


def _callee(eqn: JaxprEqn) -> Any:
    return next(eqn.params[key] for key in CALL_PARAMS[eqn.primitive.name] if key in eqn.params)


# Each of these gives a call its type. `read(jaxpr, captured)` makes a sub-program.
Read = Callable[..., Program]


def _scan(step: Step, read: Read) -> Step:
    constants, carries = scan_counts(step.params)
    body = read(step.params["jaxpr"], step.inputs[:constants])
    return step.as_a(Scan, inputs=step.inputs[constants:], programs=[body], carries=carries)


def _while(step: Step, read: Read) -> Step:
    for_condition = step.params["cond_nconsts"]
    constants = for_condition + step.params["body_nconsts"]
    condition = read(step.params["cond_jaxpr"], step.inputs[:for_condition])
    body = read(step.params["body_jaxpr"], step.inputs[for_condition:constants])
    carries = step.inputs[constants:]
    return step.as_a(While, inputs=carries, programs=[condition, body], carries=len(carries))


def _cond(step: Step, read: Read) -> Step:
    return step.as_a(Cond, programs=[read(branch) for branch in step.params["branches"]])


def _checkpoint(step: Step, read: Read) -> Step:
    return step.as_a(Checkpoint, inputs=[], programs=[read(step.params["jaxpr"], step.inputs)])


def _wrapper(kind: type[Step], step: Step, read: Read) -> Step:
    return step.as_a(kind, programs=[read(step.params["jaxpr"])])


_CALL_READERS: dict[str, Callable[[Step, Read], Step]] = {
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "remat2": _checkpoint,
    "shard_map": functools.partial(_wrapper, ShardMap),
    "jit": functools.partial(_wrapper, ShardedJit),
    **dict.fromkeys(ANNOTATING_CALLS, functools.partial(_wrapper, Annotated)),
}
_JAXPR_PARAMS = ("jaxpr", "cond_jaxpr", "body_jaxpr", "branches")
