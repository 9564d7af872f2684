"""The leaf that makes a `ScaledArray` refuse leafwise arithmetic.

`jax.tree.map(lambda x: x / 2, tree)` would halve both the data and the scale. So each `ScaledArray` has one more leaf,
with a PRNG key's type. JAX moves, selects, stacks, shards and saves keys, but does no arithmetic on them. Its errors
name the type, and the type's name says what to do. The leaf's value means nothing.
"""

from __future__ import annotations

from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.random import define_prng_impl


def _refuse(*_: Any) -> NoReturn:
    raise TypeError("This leaf guards a ScaledArray, and is no random key.")


_IMPLEMENTATION = define_prng_impl(
    key_shape=(2,),
    seed=_refuse,
    split=_refuse,
    random_bits=_refuse,
    fold_in=_refuse,
    name="threefry2x32",  # Orbax saves this name, and can restore only one that JAX knows.
    tag="ScaledArray: use st.tree, st.asarray or st.grad",
)
DTYPE = jax.random.key_dtype(_IMPLEMENTATION)


def is_key(x: Any) -> bool:
    return isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def guard_for(scale: Any, has_blocks: bool) -> Any:
    """A guard on the scale's devices. It has a per-tensor scale's shape, so that `vmap` and `scan` treat both alike."""
    if not isinstance(scale, jax.ShapeDtypeStruct):
        return _new_guard(scale, has_blocks)
    sharding = scale.sharding
    if has_blocks and isinstance(sharding, jax.NamedSharding):
        sharding = sharding.update(spec=jax.P())
    return jax.ShapeDtypeStruct(() if has_blocks else scale.shape, DTYPE, sharding=sharding)


@jax.jit(static_argnames="has_blocks", keep_unused=True, inline=True)
def _new_guard(scale: jax.Array, has_blocks: bool) -> jax.Array:
    zeros = jnp.zeros((), jnp.uint32) if has_blocks else jnp.zeros_like(scale, jnp.uint32)
    return jax.random.wrap_key_data(jnp.stack([zeros, zeros], axis=-1), impl=_IMPLEMENTATION)


def adopted(leaf: Any) -> Any:
    """The leaf. If it is a guard that a checkpoint brought back as an ordinary key, it gets its own type again."""
    if is_key(leaf) and leaf.dtype != DTYPE:
        return jax.random.wrap_key_data(jax.random.key_data(leaf), impl=_IMPLEMENTATION)
    return leaf
