"""Runs a function with an observer that sends each rounded tensor to the host."""

from __future__ import annotations

import collections
import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..core.formats import FLOAT32, Format
from ..core.measuring import any_non_finite
from ..core.mesh import unsharded
from ..core.paths import Path
from ..core.policy import DEFAULT_POLICY, Policy, PolicyLike
from ..core.storage import asarray, is_array, is_float
from ..transform.autoscale import Transform, policy_of_state, resolve
from ..transform.emit.operation import Value
from ..transform.label import Labels
from ..transform.observer import Observer
from ..transform.plan import Plan
from ..transform.plan.draft import KEEP
from ..transform.program import Step
from ..transform.registry import Family, family_of
from .naming import Layer, direction_of, layer_of, source_line
from .statistics import Comparison
from .tabulate import Report, Tensor

_PIECE = 24_000  # entries


class _Named(Observer):
    def __init__(self) -> None:
        self._paths: Sequence[Path] = ()
        self._layers: dict[tuple[Path, Path], Layer] = {}

    def planned(self, plan: Plan, labels: Labels) -> None:
        self._paths = [leaf.path for leaf in labels.arguments]

    def layer(self, step: Step) -> Layer:
        key = step.place.layer, step.parameter or step.module
        if key == ((), ()):
            return layer_of(step, ())
        if key not in self._layers:
            self._layers[key] = layer_of(step, self._paths)
        return self._layers[key]


def _send_in_pieces(record: Callable[..., None], exact: Any, rounded: Any, scales: jax.Array) -> None:
    """JAX copies a callback's operand of 100 kB or more on a thread pool, which deadlocks if callbacks fill it."""
    pair = jnp.stack([unsharded(jnp.asarray(x, jnp.float32)).ravel() for x in (exact, rounded)])
    pieces, rest = divmod(pair.shape[1], _PIECE)

    def send(start: Any, size: int) -> None:
        jax.debug.callback(record, *jax.lax.dynamic_slice_in_dim(pair, start, size, axis=1), scales)

    if pieces:
        jax.lax.fori_loop(0, pieces, lambda index, _: send(index * _PIECE, _PIECE), None)
    if rest:
        send(pieces * _PIECE, rest)


class _Tensors(_Named):
    compares = True

    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[Tensor] = []
        self.without_rule: collections.Counter[tuple[str, str]] = collections.Counter()
        self.measurements = 0
        self._lock = threading.Lock()  # callbacks come from the runtime's threads

    def rounded(self, step: Step, role: str, format: Format, parts: Callable[[], tuple[Any, Any, Any]]) -> None:
        tensor = Tensor(self.layer(step), direction_of(step), role, format, Comparison())
        self.tensors.append(tensor)

        def record(*arrays: Any) -> None:
            exact, rounded, scales = map(np.asarray, arrays)
            with self._lock:
                tensor.comparison.add(exact, rounded, scales, format)

        exact, rounded, scale = parts()
        _send_in_pieces(record, exact, rounded, jnp.stack([jnp.min(scale), jnp.max(scale)]))

    def multiplied(self, step: Step, parts: Callable[[], tuple[Any, Any]]) -> None:
        self.rounded(step, "product", FLOAT32, lambda: (*parts(), np.float32(1)))

    def measured(self, step: Step) -> None:
        self.measurements += 1

    def lacked_rule(self, step: Step) -> None:
        self.without_rule[step.name, source_line(step)] += 1


class _FirstNonFinite(_Named):
    """Looks at every step, so it runs only when something is known to be wrong."""

    def __init__(self) -> None:
        super().__init__()
        self.found: dict[int, dict[str, str]] = {}
        self._steps = 0

    def computed(self, step: Step, operands: Sequence[Value], results: Sequence[Value]) -> None:
        outputs = [x.wide for x in results if is_float(x.data)]
        if not outputs or step.programs or step.name == KEEP:
            return
        # A mask's -inf is meant. It is trouble when it appears unasked, reaches a matmul, or turns into NaN.
        is_trouble = any_non_finite(outputs)
        if family_of(step) is not Family.BILINEAR:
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


def _observe(fn: Callable[..., Any], transform: Transform, args: Any, kwargs: Any) -> bool:
    """Runs on copies, so NNX objects don't change. Returns whether a result was not finite."""
    leaves, treedef = jax.tree.flatten((args, kwargs))

    @jax.jit
    def run(arrays: list[Any]) -> jax.Array:
        merged = [leaf if x is None else x for x, leaf in zip(arrays, leaves, strict=True)]
        args, kwargs = jax.tree.unflatten(treedef, merged)
        results = jax.tree.leaves(asarray(transform(fn)(*args, **kwargs)))
        return any_non_finite([x for x in results if is_float(x)])

    went_non_finite = bool(run([leaf if is_array(leaf) else None for leaf in leaves]))
    jax.effects_barrier()
    return went_non_finite


def report(fn: Callable[..., Any], policy: PolicyLike | None = None) -> Callable[..., Report]:
    """Returns a function that runs `fn` as `autoscale` would, and gives an account of its numerics by layer.

        print(st.report(jax.value_and_grad(loss_fn), policy="fp8")(state.params, batch))

    Call it outside `jit`. It copies every rounded tensor to the host, so give it one ordinary batch.
    """
    requested = resolve(policy)

    def run(*args: Any, **kwargs: Any) -> Report:
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((args, kwargs))):
            raise TypeError("st.report needs concrete arguments. Call it outside jit, vmap and grad.")
        chosen: Policy = requested or policy_of_state((args, kwargs)) or DEFAULT_POLICY
        seen, search = _Tensors(), _FirstNonFinite()
        transform = Transform(chosen, plain_results=True, observer=seen)
        if _observe(fn, transform, args, kwargs) or any(tensor.comparison.non_finite for tensor in seen.tensors):
            _observe(fn, dataclasses.replace(transform, observer=search), args, kwargs)
        return Report(
            chosen,
            [tensor for tensor in seen.tensors if tensor.comparison.entries],  # not those of an untaken branch
            seen.without_rule,
            seen.measurements,
            search.found[min(search.found)] if search.found else None,
        )

    return run
