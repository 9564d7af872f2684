"""The fourth pass: from a plan to JAX operations. It decides nothing. `report` is the same pass with an observer."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ...core import storage
from ...core.scaled_array import is_scaled
from ...core.tracing.markers import refuse_derivative
from ..label import Labels
from ..observer import Observer
from ..plan import Plan
from ..program import Node
from .exports import exported
from .interpreter import Interpreter
from .rules import rule_for
from .value import Value


def emit(
    plan: Plan, labels: Labels, arguments: Sequence[Any], constants: Mapping[Node, Any], observer: Observer
) -> list[Any]:
    program = plan.program
    interpreter = Interpreter(rule_for, observer, {node: _guarded(x) for node, x in constants.items()})
    arguments = list(map(_guarded, arguments))
    values = interpreter.run(program, dict(zip(program.inputs, map(Value.of, arguments), strict=True)))
    counters = [value.data for value, node in zip(values, program.outputs, strict=True) if _is_counter(node)]
    results = zip(values, plan.exports, labels.results, strict=True)
    return [exported(value, export, leaf.path, arguments, counters) for value, export, leaf in results]


def _guarded(x: Any) -> Any:
    """Differentiating the emitted program would send unscaled gradients through its low-precision casts."""
    if is_scaled(x):
        return x.with_equal_parts(*map(_guarded, x.parts().values()))
    return refuse_derivative(x) if isinstance(x, jax.core.Tracer) and storage.is_float(x) else x


def _is_counter(node: Node) -> bool:
    return not node.shape and node.has_type(jnp.integer)
