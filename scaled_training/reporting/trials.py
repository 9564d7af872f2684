"""One call of a function, and the ways to run it: under a policy, in float32, and with switches on its quantization."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..core.paths import path_of
from ..core.policy import Policy
from ..core.scaled_array import dequantized, is_quantized, is_scaled
from ..core.storage import is_array
from ..transform.autoscale import Transform
from ..transform.compat import RUN_ONCE
from ..transform.emit import emit
from ..transform.program import Node
from . import emulation
from .accuracy import Errors, non_finite_count, sketch
from .emulation import Suspect
from .observers import Planned, Tensors

_FEW_ENTRIES = 2**22  # in the arguments. Below it, a CPU spends longer compiling a report than running it.


def split(call: Any) -> tuple[list[Any], Any]:
    """The arrays of `(fn, args, kwargs)`, and all else about it. NNX objects are rebuilt, so that they don't change."""
    leaves, treedef = jax.tree.flatten(call)
    arrays = [x if is_array(x) else None for x in leaves]
    return arrays, (
        treedef,
        [None if is_array(x) else x for x in leaves],
        [x is not None and jax.typeof(x) for x in arrays],
    )


def _is_comparable(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact) and x.size > 0


def _values(results: Any) -> Iterator[tuple[int, str, Any]]:
    """Each result's place among the program's outputs, its name, and its values. A packed moment is several outputs."""
    place = 0
    for keys, leaf in jax.tree.leaves_with_path(results, is_leaf=is_quantized):
        if is_array(leaf) or is_quantized(leaf):
            yield place, "/".join(path_of(keys)), dequantized(leaf)
            place += len(jax.tree.leaves(leaf, is_leaf=is_scaled))


class Programs:
    """The compiled programs for calls of one form."""

    def __init__(self, form: Any, policy: Policy) -> None:
        self.form, self.policy, self.seen = form, policy, Tensors()
        self.names: list[str] = []
        self._positions: list[int] = []
        is_small = jax.default_backend() == "cpu" and sum(x.size for x in form[2] if x) < _FEW_ENTRIES
        self._jit = functools.partial(jax.jit, compiler_options=RUN_ONCE if is_small else None)
        self.observed = self.compiled(policy, self.seen)
        self.reference = self._jit(self._reference)

    def results(self, arrays: Sequence[Any], policy: Policy, observer: Planned, emitter: Any = emit) -> list[Any]:
        """A sketch of each of the function's float results, and of the gradients that it uses."""
        treedef, static, _ = self.form
        fn, args, kwargs = jax.tree.unflatten(
            treedef, [s if x is None else x for x, s in zip(arrays, static, strict=True)]
        )
        results = Transform(policy, plain_results=True, observer=observer, emit=emitter)(fn)(*args, **kwargs)
        chosen = {i: (name, x) for i, name, x in _values(results) if _is_comparable(x)}
        used, observer.used_gradients = observer.used_gradients, []
        chosen |= {i - len(used): (f"(gradient {i}, of shape {x.shape})", x) for i, x in enumerate(used)}
        self._positions, self.names = list(chosen), [name for name, _ in chosen.values()]
        return [sketch(x) for _, x in chosen.values()]

    def _reference(self, arrays: Sequence[Any], shakes: jax.Array) -> list[Any]:
        return self.results(arrays, self.policy, Planned(), functools.partial(emulation.reference, shakes))

    def compiled(self, policy: Policy, observer: Planned, suspects: Sequence[Suspect] = ()) -> Callable[..., Any]:
        def run(arrays: Sequence[Any], switches: jax.Array | None = None) -> Any:
            if switches is None:
                return self.results(arrays, policy, observer)
            emitter = functools.partial(emulation.switched, dict(zip(suspects, switches, strict=True)))
            return self.results(arrays, policy, observer, emitter)

        return self._jit(run)

    @property
    def nodes(self) -> list[Node]:
        """Those of the float results, once `observed` has run."""
        return [self.seen.labels.program.outputs[index] for index in self._positions]


class Trials:
    """The same, with one call's arrays and its float32 results."""

    def __init__(self, programs: Programs, arrays: Sequence[Any]) -> None:
        self.programs, self.arrays = programs, arrays
        self._wanted = jax.device_get(programs.reference(arrays, np.zeros(len(arrays), np.float32)))
        got = jax.device_get(programs.observed(arrays))
        self.errors, self.went_non_finite = self._errors(got), any(map(non_finite_count, got))

    def _errors(self, sketches: Sequence[Any]) -> Errors:
        got, gradients = jax.device_get(sketches), self.programs.seen.labels.gradients
        jax.effects_barrier()
        return Errors(got, self._wanted, [node in gradients for node in self.programs.nodes])

    def under(self, policy: Policy, observer: Planned) -> Errors:
        return self._errors(self.programs.compiled(policy, observer)(self.arrays))

    def shaken(self, shakes: Mapping[int, float]) -> Errors:
        """In float32, with relative noise of these sizes on the arguments of these numbers."""
        sizes = np.array([shakes.get(index, 0) for index in range(len(self.arrays))], np.float32)
        return self._errors(self.programs.reference(self.arrays, sizes))

    def with_switches(self, suspects: Sequence[Suspect]) -> Callable[[Collection[Suspect]], Errors]:
        """A function that gives the errors if only some of the suspects are quantized."""
        run = self.programs.compiled(self.programs.policy, Planned(), suspects)
        return lambda on: self._errors(run(self.arrays, np.array([x in on for x in suspects], bool)))
