"""Reads a name stack: which layer a step is in, under which scopes, and in which pass."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

from jax.extend import source_info_util

from ..core.paths import Path
from ..core.policy import Policy
from ..core.tracing import markers

# A stack has two kinds of entry. Only JAX makes this kind, so no name of the user's is taken for one.
(_JVP,) = source_info_util.new_name_stack().transform("jvp").stack
(_TRANSPOSE,) = source_info_util.new_name_stack().transform("transpose").stack
_TRANSFORM = type(_JVP)
_RECOMPUTED = "rematted_computation"


@dataclasses.dataclass(frozen=True)
class Place:
    """What a name stack says about the steps under it.

    Attributes:
      layer: the user's own names, such as linen's modules.
      tags: those that `st.grad` gave a forward matmul, and that its backward matmuls inherit.
      is_backward: whether the step is in a backward pass.
      is_outermost_backward: whether that pass is inside no other derivative, as a gradient that is only logged is.
      is_recomputed: whether `jax.checkpoint` repeats it there. Such a step counts as forward.
      is_differentiated: whether it is inside a derivative, in either pass.
      scope: the policy of the innermost scope.
      scope_is_explicit: whether that is a `policy_scope`, and not the default of a nested transform.
    """

    layer: Path = ()
    tags: tuple[str, ...] = ()
    is_backward: bool = False
    is_outermost_backward: bool = False
    is_recomputed: bool = False
    is_differentiated: bool = False
    is_strict: bool = False
    scope: Policy | None = None
    scope_is_explicit: bool = False

    def within(self, name_stack: Any) -> Place:
        """The place of a step that has this name stack, inside a call that is here."""
        return functools.reduce(_entered, name_stack.stack, self)


def _entered(place: Place, entry: Any) -> Place:
    if type(entry) is _TRANSFORM:
        return _transformed(place, entry)
    name = entry.name
    if name == _RECOMPUTED:
        return dataclasses.replace(place, is_backward=False, is_outermost_backward=False, is_recomputed=True)
    if name == markers.STRICT_SCOPE:
        return dataclasses.replace(place, is_strict=True)
    if name.startswith(markers.TAG_PREFIX):
        return dataclasses.replace(place, tags=(*place.tags, name))
    if scope := markers.read_scope(name):
        policy, is_explicit = scope
        return dataclasses.replace(place, scope=policy, scope_is_explicit=is_explicit)
    if "->" in name:  # `einsum` names a scope after its subscripts
        return place
    return dataclasses.replace(place, layer=(*place.layer, *filter(None, name.split("/"))))


def _transformed(place: Place, entry: Any) -> Place:
    if entry == _JVP:
        return dataclasses.replace(place, is_differentiated=True)
    if entry == _TRANSPOSE:
        is_outermost = place.is_outermost_backward or not place.is_differentiated
        return dataclasses.replace(place, is_backward=True, is_outermost_backward=is_outermost)
    return place
