"""What user code leaves in a trace for `autoscale` to read. Outside `autoscale` each marker does nothing."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from ..policy import Policy, PolicyLike

# Part of `jit`'s cache key, so a trace made inside `autoscale` is never reused outside it.
_tracing = jax.make_user_context(False)


def inside_autoscale() -> bool:
    return bool(_tracing.value)


def tracing_for_autoscale() -> contextlib.AbstractContextManager[Any]:
    return _tracing(True)


# Entries of the name stack. They have the package's name, and are matched whole, so that no user's name is one.
STRICT_SCOPE = "scaled_training.strict"
TAG_PREFIX = "scaled_training.product_"
_SCOPE = re.compile(r"scaled_training\.(scope|default)_(\d+)")
_POLICY_MARK = re.compile(r"scaled_training\.policy_(\d+)")
_policies: list[Policy] = []


def _number(policy: Policy) -> int:
    """A trace holds only names, so a policy goes into it by its number."""
    if policy not in _policies:
        _policies.append(policy)
    return _policies.index(policy)


@contextlib.contextmanager
def _scope(kind: str, policy: PolicyLike) -> Iterator[None]:
    # JAX carries the name stack into the backward pass and through every other transform.
    with jax.named_scope(f"scaled_training.{kind}_{_number(Policy.of(policy))}"):
        yield


@contextlib.contextmanager
def policy_scope(policy: PolicyLike) -> Iterator[None]:
    """Runs part of a transformed function, and its gradient, under another policy.

    A context manager and a decorator. Outside `autoscale` it does nothing. The innermost scope wins. A matmul that
    needs float32 keeps it, and a wider scope gives no matmul fewer bits than it had.

        with st.policy_scope("fp32"):
            logits = hidden @ head
    """
    with _scope("scope", policy):
        yield


def default_scope(policy: Policy) -> Any:
    """The scope of a nested transform. What a matmul feeds still decides its precision."""
    return _scope("default", policy)


def read_scope(name: str) -> tuple[Policy, bool] | None:
    """If an entry of the name stack is a scope's: its policy, and whether it is a `policy_scope`."""
    match = _SCOPE.fullmatch(name)
    return (_policies[int(match[2])], match[1] == "scope") if match else None


def mark_policy(x: jax.Array, policy: Policy | None) -> jax.Array:
    """x, a stored parameter or a value in an optimizer's update. It tells an enclosing `autoscale` its policy."""
    if policy is None or not inside_autoscale():
        return x
    return checkpoint_name(x, f"scaled_training.policy_{_number(policy)}")


def read_policy_mark(name: Any) -> Policy | None:
    match = _POLICY_MARK.fullmatch(name) if isinstance(name, str) else None
    return _policies[int(match[1])] if match else None


RESCALE = "scaled_training.rescale"
ROUNDED_UPDATE = "scaled_training.rounded_update"


def mark_rescale(x: jax.Array) -> jax.Array:
    return checkpoint_name(x, RESCALE)


def mark_rounded_update(x: jax.Array) -> jax.Array:
    return checkpoint_name(x, ROUNDED_UPDATE) if inside_autoscale() else x


@jax.custom_vjp
def mark_gradient_rescale(x: jax.Array) -> jax.Array:
    return x


mark_gradient_rescale.defvjp(lambda x: (x, None), lambda _, gradient: (mark_rescale(gradient),))


# store(new, old, seed, keep_old, format=, stay_positive=): see `storage.store`. Inside `autoscale` a
# `ScaledArray` looks like float32, so only the transform knows how `old` is held.
store_p = Primitive("scaled_training_store")


def _store_plain(new: Any, old: Any, seed: Any, keep_old: Any, **_: Any) -> jax.Array:
    return jax.numpy.where(keep_old, old, new)


def _store_batched(operands: Any, axes: Any, **params: Any) -> tuple[jax.Array, int]:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    new, old, seed, keep_old = (
        jax.numpy.broadcast_to(x, (size, *x.shape)) if axis is None else jax.numpy.moveaxis(x, axis, 0)
        for x, axis in zip(operands, axes, strict=True)
    )
    new = jax.vmap(jax.numpy.where)(keep_old, old, new)
    return store_p.bind(new, old, seed[0], False, **params), 0


store_p.def_impl(_store_plain)
store_p.def_abstract_eval(lambda new, *_, **__: new)
mlir.register_lowering(store_p, mlir.lower_fun(_store_plain, multiple_results=False))
batching.primitive_batchers[store_p] = _store_batched


@jax.custom_jvp
def refuse_derivative(x: Any) -> Any:
    """The identity, until JAX differentiates it: a derivative with respect to data or a scale is not the value's."""
    return x


@refuse_derivative.defjvp
def _refuse(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "jax.grad and its kin can't differentiate through a ScaledArray or through st.autoscale from outside: "
        "the gradient would carry no scale. Use st.grad or st.value_and_grad, or call jax.grad inside the "
        "function that you give to st.autoscale."
    )
