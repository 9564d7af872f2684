"""Observers of an emitted program: one sums up each quantized tensor, and one finds the first non-finite value."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..core.formats import FLOAT32, Format
from ..core.numerics.measuring import any_non_finite
from ..core.numerics.products import HIGHEST
from ..core.storage import is_float
from ..core.xla.mesh import explicit_spec
from ..transform.emit.op import Op
from ..transform.emit.products import SIDES
from ..transform.emit.value import Value
from ..transform.flow import Flow
from ..transform.label import Labels
from ..transform.label.values import find_gradients
from ..transform.observer import Observer
from ..transform.plan import Plan
from ..transform.plan.steps import Keep, Product, Quantize
from ..transform.program import Call, Cond, Node, Program, Scan, Step, While
from ..transform.registry import Family, Trait
from .naming import Namer, direction_of, source_line
from .rows import Tensor
from .statistics import Comparison, summarize

_MOST_ROWS = 128
_DEEPEST_STACK = 128  # a longer loop runs over time or data, and its iterations share their rows


class Planned(Observer):
    is_reporting = True
    plan: Plan
    labels: Labels
    layer: Namer
    used_gradients: list[Any]

    def taps(self, program: Program) -> list[Node]:
        """The gradients that the function goes on to use. In a training step's results, the old weights hide them."""
        gradients = find_gradients(Flow.of(program)) - set(program.outputs)
        users = (step for step in program.steps if not (step.place.is_backward or step.place.is_differentiated))
        reads = (x for step in users if gradients.isdisjoint(step.outputs) for x in step.reads() if x in gradients)
        return [node for node in dict.fromkeys(reads) if node.has_type(jnp.floating) and node.size]

    def tapped(self, arrays: Sequence[Any]) -> None:
        self.used_gradients = list(arrays)

    def planned(self, plan: Plan, labels: Labels) -> None:
        self.plan, self.labels, self.layer = plan, labels, Namer([leaf.path for leaf in labels.arguments])


class Tensors(Planned):
    compares = True

    def __init__(self) -> None:
        self.without_rule: collections.Counter[tuple[str, str]] = collections.Counter()
        self.measurements = 0
        self._seen: list[tuple[Tensor, dict[int | None, Comparison]]] = []  # for each use, by iteration
        self._summed: dict[Any, dict[int | None, Comparison]] = {}
        self._iteration: Any = None
        self._lock = threading.Lock()  # callbacks come from the runtime's threads

    def take(self) -> list[Tensor]:
        """The tensors that have run since the last call. Those of an untaken branch have not."""
        tensors = [
            dataclasses.replace(blank, comparison=seen[index], iteration=index)
            for blank, seen in self._seen
            for index in sorted(seen, key=lambda index: index or 0)
        ]
        for _, seen in self._seen:
            seen.clear()
        return tensors

    def planned(self, plan: Plan, labels: Labels) -> None:
        super().planned(plan, labels)
        steps = list(plan.program.all_steps())
        self._originals = {step.result: step.repeats for step in steps if isinstance(step, Quantize) and step.repeats}
        for step in steps:
            if isinstance(step, Keep):
                self._originals.update(zip(step.outputs, step.inputs, strict=True))
        branches = (program for step in steps if isinstance(step, Cond | While) for program in step.programs)
        self._may_not_run = {step for program in branches for step in program.all_steps()}

    def _identity(self, step: Step, role: str, format: Format) -> Any:
        """The same for each use of one quantized operand. Summing it up once halves the program."""
        if role not in SIDES or format.is_rounded_by_product or step in self._may_not_run:
            return len(self._seen)
        node = step.inputs[SIDES.index(role)]
        return self._originals.get(node, node), self._iteration is None

    def counts(self, scan: Scan) -> bool:
        weights = self.labels.weights
        return scan.length <= _DEEPEST_STACK and any(stack in weights or not weights for stack, _ in scan.slices)

    @contextlib.contextmanager
    def iterating(self, index: Any) -> Iterator[None]:
        outer, self._iteration = self._iteration, self._iteration if index is None else index
        yield
        self._iteration = outer

    def rounded(self, step: Step, role: str, format: Format, parts: Callable[[], tuple[Any, Any, Any]]) -> None:
        identity = self._identity(step, role, format)
        is_new, seen = identity not in self._summed, self._summed.setdefault(identity, {})
        is_bounded = isinstance(step, Product) and role in SIDES and step.operands[SIDES.index(role)].is_bounded
        blank = Tensor(self.layer(step), direction_of(step), role, format, Comparison(), is_bounded=is_bounded)
        self._seen.append((blank, seen))
        if not is_new:
            return
        exact, rounded, scales = parts()
        size = jnp.size(exact)

        def record(iteration: Any, summary: Any) -> None:
            index = None if iteration is None else int(iteration)
            with self._lock:
                seen.setdefault(index, Comparison()).add(size, *jax.tree.map(np.asarray, summary))

        if size:
            jax.debug.callback(record, self._iteration, summarize(exact, rounded, scales, np.float32(format.largest)))

    def multiplied(self, op: Op[Product], operands: Sequence[Value], sizes: Sequence[Any], result: Value) -> None:
        factors, got = [x.unrounded for x in operands], result.float32
        if not op.step.has(Trait.CONVOLVES | Trait.RAGGED) and not any(any(explicit_spec(x)) for x in (*factors, got)):
            factors, got = _thinned(op.step, factors, got)
        (want,) = op.bind(*factors, *sizes, precision=HIGHEST, preferred_element_type=np.dtype(np.float32))
        self.rounded(op.step, "product", FLOAT32, lambda: (want, got, np.float32(1)))

    def measured(self, step: Step) -> None:
        self.measurements += 1

    def lacked_rule(self, step: Step) -> None:
        self.without_rule[step.name, source_line(step)] += 1


def _thinned(step: Step, factors: Sequence[jax.Array], result: jax.Array) -> tuple[list[jax.Array], jax.Array]:
    """Every few rows and columns of a large matmul, so that its float32 reference takes little time or memory."""
    contracting, batch = step.params["dimension_numbers"]
    thinned, strides = [], [1] * len(batch[0])
    for x, *taken in zip(factors, contracting, batch, strict=True):
        free = [axis for axis in range(x.ndim) if not any(axis in axes for axes in taken)]
        own = [-(-n // _MOST_ROWS) | 1 if axis in free else 1 for axis, n in enumerate(x.shape)]
        thinned.append(jax.lax.slice(x, [0] * x.ndim, x.shape, own))
        strides += [own[axis] for axis in free]
    strides = [strides[axis] for axis in step.permutation or range(result.ndim)]
    return thinned, jax.lax.slice(result, [0] * result.ndim, result.shape, strides)


class FirstNonFinite(Planned):
    """Looks at every step, so it runs only when something is known to be wrong."""

    def __init__(self) -> None:
        self.found: dict[int, dict[str, str]] = {}
        self._steps = 0

    def computed(self, step: Step, operands: Sequence[Value], results: Sequence[Value]) -> None:
        outputs = [x.wide for x in results if is_float(x.data)]
        if not outputs or isinstance(step, Call | Keep):
            return
        # A mask's -inf is meant. It is trouble when it appears unasked, reaches a matmul, or turns into NaN.
        is_trouble = any_non_finite(outputs)
        if step.family is not Family.BILINEAR:
            inputs = [
                jnp.asarray(x.wide)
                for x, node in zip(operands, step.inputs, strict=True)
                if node.has_type(jnp.floating)
            ]
            is_trouble &= ~any_non_finite(inputs) | jnp.array([jnp.isnan(x).any() for x in outputs]).any()
        self._steps += 1
        place = {
            "layer": self.layer(step).name,
            "direction": direction_of(step),
            "primitive": step.name,
            "source": source_line(step),
        }
        jax.debug.callback(functools.partial(self._record, self._steps, place), is_trouble)

    def _record(self, order: int, place: dict[str, str], is_trouble: Any) -> None:
        if np.any(is_trouble):
            self.found[order] = place
