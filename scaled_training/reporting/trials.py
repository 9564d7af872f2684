"""One call of a function, and the ways to run it: under a policy, in float32, and with switches on its roundings."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..core.measuring import any_non_finite
from ..core.paths import path_of
from ..core.policy import Policy
from ..core.storage import asarray, is_array, is_float
from ..transform.autoscale import Transform
from ..transform.emit import emit
from ..transform.program import Node
from . import emulation
from .accuracy import Errors, compare
from .emulation import Suspect
from .observers import Planned, Tensors


def split(call: Any) -> tuple[list[Any], Any]:
    """The arrays of `(fn, args, kwargs)`, and all else about it. NNX objects are rebuilt, so that they don't change."""
    leaves, treedef = jax.tree.flatten(call)
    arrays = [x if is_array(x) else None for x in leaves]
    return arrays, (
        treedef,
        [None if is_array(x) else x for x in leaves],
        [x is not None and jax.typeof(x) for x in arrays],
    )


class Programs:
    """The compiled programs for calls of one form."""

    def __init__(self, form: Any, policy: Policy) -> None:
        self.form, self.policy, self.seen = form, policy, Tensors()
        self.names: list[str] = []
        self._positions: list[int] = []
        self.observed = self.compared(policy, self.seen)
        self.reference = jax.jit(self._reference)

    def results(self, arrays: Sequence[Any], policy: Policy, observer: Planned, emitter: Any = emit) -> list[Any]:
        """The function's float results."""
        treedef, static, _ = self.form
        fn, args, kwargs = jax.tree.unflatten(
            treedef, [s if x is None else x for x, s in zip(arrays, static, strict=True)]
        )
        results = Transform(policy, plain_results=True, observer=observer, emit=emitter)(fn)(*args, **kwargs)
        keyed = [(keys, x) for keys, x in jax.tree.leaves_with_path(asarray(results)) if is_array(x)]
        self._positions = [index for index, (_, x) in enumerate(keyed) if is_float(x) and x.size]
        self.names = ["/".join(path_of(keyed[index][0])) for index in self._positions]
        return [keyed[index][1] for index in self._positions]

    def _reference(self, arrays: Sequence[Any], shakes: jax.Array) -> list[Any]:
        return self.results(arrays, self.policy, Planned(), functools.partial(emulation.reference, shakes))

    def compared(self, policy: Policy, observer: Planned, suspects: Sequence[Suspect] = ()) -> Callable[..., Any]:
        """Compiles a run that returns only comparisons with the wanted results, and whether any result isn't finite."""

        def run(arrays: Sequence[Any], wanted: Sequence[Any], *switches: jax.Array) -> Any:
            emitter: Any = emit
            if switches:
                emitter = functools.partial(emulation.switched, dict(zip(suspects, switches[0], strict=True)))
            results = self.results(arrays, policy, observer, emitter)
            return list(map(compare, results, wanted)), any_non_finite(results) if observer is self.seen else False

        return jax.jit(run)

    @property
    def nodes(self) -> list[Node]:
        """Those of the float results, once `observed` has run."""
        return [self.seen.labels.program.outputs[index] for index in self._positions]

    def errors(self, comparisons: Sequence[Any]) -> Errors:
        return Errors(jax.device_get(comparisons), [node in self.seen.labels.gradients for node in self.nodes])


class Trials:
    """The same, with one call's arrays and its float32 results."""

    def __init__(self, programs: Programs, arrays: Sequence[Any]) -> None:
        self.programs, self.arrays = programs, arrays
        self._wanted = jax.block_until_ready(programs.reference(arrays, np.zeros(len(arrays), np.float32)))
        comparisons, went_non_finite = programs.observed(arrays, self._wanted)
        self.errors, self.went_non_finite = programs.errors(comparisons), bool(went_non_finite)
        jax.effects_barrier()

    def under(self, policy: Policy, observer: Planned) -> Errors:
        errors = self.programs.errors(self.programs.compared(policy, observer)(self.arrays, self._wanted)[0])
        jax.effects_barrier()
        return errors

    def shaken(self, shakes: Mapping[int, float]) -> Errors:
        """In float32, with relative noise of these sizes on the arguments of these numbers."""
        sizes = np.float32([shakes.get(index, 0) for index in range(len(self.arrays))])
        return self.programs.errors(list(map(compare, self.programs.reference(self.arrays, sizes), self._wanted)))

    def with_switches(self, suspects: Sequence[Suspect]) -> Callable[[Collection[Suspect]], Errors]:
        """A function that gives the errors if only some of the suspects round."""
        run = self.programs.compared(self.programs.policy, Planned(), suspects)
        return lambda on: self.programs.errors(
            run(self.arrays, self._wanted, jnp.array([x in on for x in suspects]))[0]
        )
