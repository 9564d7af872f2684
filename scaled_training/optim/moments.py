"""Which fields of an optimizer's state can be stored in low precision.

A moment is a decaying average, so it forgets its rounding errors. Sums, running maxima, copies of the
parameters and anything unknown would keep theirs, and stay as the optimizer made them.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax
import optax

from ..core.paths import Path, path_of
from ..core.scaled_array import is_quantized
from ..core.storage import is_state

_ORDERS: dict[type, dict[str, int]] = {}


def register_moments(state_type: type, *, first: Iterable[str] = (), second: Iterable[str] = ()) -> None:
    """Lets `dynamic_rescale` quantize fields of an optimizer's state. Replaces the type's earlier entry.

        st.optim.register_moments(MyState, first=["velocity"], second=["variance"])

    Args:
      state_type: a `NamedTuple` or dataclass.
      first: its fields that are decaying averages of gradients.
      second: those that are decaying averages of their squares. A positive entry never rounds to zero.

    A field that the update isn't known to decay, such as Adamax's `nu`, keeps 32 bits all the same.
    """
    orders = {
        name: order
        for order, names in enumerate((first, second), 1)
        for name in ([names] if isinstance(names, str) else names)
    }
    if dataclasses.is_dataclass(state_type):
        fields = tuple(field.name for field in dataclasses.fields(state_type))
    else:
        fields = getattr(state_type, "_fields", ())
    for name in orders:
        if name not in fields:
            raise ValueError(f"{state_type.__name__} has no field {name!r}. Its fields are: {', '.join(fields)}.")
    _ORDERS[state_type] = orders


register_moments(optax.TraceState, first=["trace"])
register_moments(optax.ScaleByAdamState, first=["mu"], second=["nu"])
register_moments(optax.ScaleByBeliefState, first=["mu"], second=["nu"])
register_moments(optax.ScaleByLionState, first=["mu"])
register_moments(optax.ScaleByNovogradState, first=["mu"])
register_moments(optax.ScaleByRmsState, second=["nu"])
register_moments(optax.ScaleByAmsgradState, first=["mu"])  # its running maximum would collect `nu`'s noise
register_moments(optax.contrib.MuonState, first=["mu"])


def second_moment_fields() -> set[str]:
    return {name for orders in _ORDERS.values() for name, order in orders.items() if order == 2}


@dataclasses.dataclass(frozen=True)
class Slot:
    """A leaf's place in an optimizer's state."""

    path: Path
    order: int | None = None  # 1 or 2 for a moment
    parameter: Path = ()  # a moment's path below its field

    @property
    def owner(self) -> tuple[Path, Path]:
        """What the moments of one parameter in one transform have in common."""
        return self.path[: -len(self.parameter) - 1], self.parameter


def map_state(fn: Callable[..., Any], state: Any, *rest: Any) -> Any:
    """`fn(slot, leaf, *other_leaves)` over a state. One that a nested `dynamic_rescale` manages is a single leaf."""

    def visit(keys: Any, node: Any, *others: Any) -> Any:
        path = path_of(keys)
        if type(node) not in _ORDERS:
            return fn(Slot(path), node, *others)

        def visit_field(keys: Any, leaf: Any, *other_leaves: Any) -> Any:
            inner = path_of(keys)
            return fn(Slot(path + inner, _ORDERS[type(node)].get(inner[0]), inner[1:]), leaf, *other_leaves)

        return jax.tree.map_with_path(visit_field, node, *others, is_leaf=is_quantized)

    return jax.tree.map_with_path(
        visit, state, *rest, is_leaf=lambda x: type(x) in _ORDERS or is_quantized(x) or is_state(x)
    )
