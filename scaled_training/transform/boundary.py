"""A call's arguments and results, as flat lists with what each leaf was declared to be."""

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ..core import storage
from ..core.formats import Format
from ..core.layout import PLAIN, Layout
from ..core.paths import Path, path_of
from ..core.scaled_array import checked, is_scaled
from ..core.storage import is_array, is_state
from ..core.tracing import views


@dataclasses.dataclass(frozen=True)
class Leaf:
    """An argument or a result."""

    path: Path  # its keys, below the argument or in the result
    state: int | None  # the number of the state that holds it
    slot: Any  # its place in that state. A returned state has the slots of the one that it updates.
    stored: Format | None = None  # if it is a `ScaledArray`
    scale_axes: int = 0
    is_differentiated: bool = False  # whether `st.grad` was asked for its gradient
    bytes: int = 0
    layout: Layout = PLAIN
    argument: Path = ()  # which positional or keyword argument it is in

    @property
    def is_parameter(self) -> bool:
        return self.is_differentiated or self.state is not None or bool(self.path and self.stored)

    @property
    def is_optimizer_state(self) -> bool:
        return "inner_state" in "/".join(self.path).split("/")


class Arguments:
    """A call's `(args, kwargs)`. Arrays are traced, and everything else is passed as it is."""

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any], differentiated: Collection[int] = ()) -> None:
        tree = (tuple(args), kwargs)
        keyed, self._treedef = jax.tree.flatten_with_path(tree, is_leaf=is_scaled)
        self._given = [x for _, x in keyed]
        traced = [(keys, x) for keys, x in keyed if _is_traced(x)]
        self.arrays = [checked(x) if is_scaled(x) else x for _, x in traced]
        positions = {("0", str(index % len(args))) for index in differentiated if args}
        self.leaves = []
        for (keys, x), (state, slot) in zip(traced, _places(tree), strict=True):
            stored, axes, layout = (x.format, jnp.ndim(x.raw_scale), x.layout) if is_scaled(x) else (None, 0, PLAIN)
            size = sum(part.size * part.dtype.itemsize for part in jax.tree.leaves(x))
            path, argument = path_of(keys[2:]), path_of(keys[:2])
            self.leaves.append(Leaf(path, state, slot, stored, axes, argument in positions, size, layout, argument))

    def avals(self) -> list[Any]:
        """The types that the user's function sees: a `ScaledArray` is float32."""
        float32 = jnp.dtype(jnp.float32)
        return [
            jax.typeof(x.data).update(shape=x.shape, dtype=float32) if is_scaled(x) else jax.typeof(x)
            for x in self.arrays
        ]

    @property
    def trains_scaled(self) -> bool:
        """Whether the parameters that are trained are `ScaledArray`s. Their moments tell, if it has any."""
        telling = [leaf for leaf in self.leaves if leaf.is_optimizer_state] or self.leaves
        return any(leaf.stored and not leaf.layout.frozen for leaf in telling)

    def shown(self, arrays: Sequence[Any], types: Sequence[str | None]) -> Any:
        """`rebuild` for the tracers that stand for the arguments. Each is cast to its type, if it has one."""
        layouts = [leaf.layout if leaf.stored else None for leaf in self.leaves]
        return self.rebuild(list(map(views.view, arrays, types, layouts)))

    def rebuild(self, arrays: Sequence[Any]) -> Any:
        remaining = iter(arrays)
        return jax.tree.unflatten(self._treedef, [next(remaining) if _is_traced(x) else x for x in self._given])


class Results:
    """What a traced function returned."""

    def __init__(self, tree: Any) -> None:
        tree = storage.asarray(tree)  # a `ScaledArray` that the function closed over
        keyed, self._treedef = jax.tree.flatten_with_path(tree)
        self._static = [None if _is_traced(x) else x for _, x in keyed]
        self.arrays = [x for _, x in keyed if _is_traced(x)]
        paths = [path_of(keys) for keys, x in keyed if _is_traced(x)]
        self.leaves = [Leaf(path, *place) for path, place in zip(paths, _places(tree), strict=True)]

    def rebuild(self, arrays: Sequence[Any]) -> Any:
        remaining = iter(arrays)
        return jax.tree.unflatten(self._treedef, [next(remaining) if x is None else x for x in self._static])


def _is_traced(x: Any) -> bool:
    return is_scaled(x) or (is_array(x) and getattr(x.dtype, "kind", "") not in ("O", "U", "S"))


def _places(tree: Any) -> Iterator[tuple[int | None, Any]]:
    """For each traced leaf, its state and slot."""
    for number, node in enumerate(jax.tree.leaves(tree, is_leaf=lambda x: is_state(x) or is_scaled(x))):
        for keys, x in jax.tree.leaves_with_path(node, is_leaf=is_scaled):
            if _is_traced(x) and is_state(node):
                yield number, (type(node), getattr(node, "policy", None), keys, x.shape)
            elif _is_traced(x):
                yield None, None
