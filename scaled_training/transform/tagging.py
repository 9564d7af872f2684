"""Gives each matmul a scope of its own, before a function is differentiated.

JAX copies a name stack to the backward pass, so each backward matmul then has the tag of its forward one.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from ..core.tracing import markers
from .compat import open_jaxpr
from .nnx_objects import call_with_objects, has_objects
from .registry import Family, facts_of


def tagged(fn: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(fn, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if has_objects((args, kwargs)):
            return call_with_objects(_call_tagged, fn, args, kwargs)
        return _call_tagged(fn, args, kwargs)

    return call


def _call_tagged(fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    returned = []

    def closure() -> list[Any]:
        # Rebuilt, so that NNX's variables belong to this trace and may be changed.
        own_args, own_kwargs = jax.tree.map(lambda x: x, (args, kwargs))
        returned.append(jax.tree.flatten(fn(*own_args, **own_kwargs)))
        return [leaf for leaf in returned[0][0] if isinstance(leaf, jax.core.Tracer)]

    jaxpr, consts = open_jaxpr(_with_tags(jax.make_jaxpr(closure)(), itertools.count()))
    computed, (leaves, treedef) = iter(jax.core.eval_jaxpr(jaxpr, consts)), returned[0]
    return jax.tree.unflatten(treedef, [next(computed) if isinstance(x, jax.core.Tracer) else x for x in leaves])


def _with_tags(param: Any, numbers: Iterator[int]) -> Any:
    """A parameter of a call, with tags in any jaxprs that it holds. It is the same object if it has no matmul."""
    if isinstance(param, Jaxpr):
        eqns = [_tagged_equation(eqn, numbers) for eqn in param.eqns]
        return param if _are_same(eqns, param.eqns) else param.replace(eqns=eqns)
    if isinstance(param, ClosedJaxpr):
        jaxpr = _with_tags(param.jaxpr, numbers)
        return param if jaxpr is param.jaxpr else param.replace(jaxpr=jaxpr)
    if isinstance(param, tuple):
        items = tuple(_with_tags(item, numbers) for item in param)
        return param if _are_same(items, param) else items
    return param


def _tagged_equation(eqn: JaxprEqn, numbers: Iterator[int]) -> JaxprEqn:
    family = facts_of(eqn.primitive.name).family
    if family is Family.BILINEAR:
        name_stack = eqn.source_info.name_stack.extend(f"{markers.TAG_PREFIX}{next(numbers)}")
        return eqn.replace(source_info=eqn.source_info.replace(name_stack=name_stack))
    if family is Family.CALLS:
        params = {key: _with_tags(value, numbers) for key, value in eqn.params.items()}
        return eqn if _are_same(params.values(), eqn.params.values()) else eqn.replace(params=params)
    return eqn


def _are_same(new: Any, old: Any) -> bool:
    return all(a is b for a, b in zip(new, old, strict=True))
