"""Turns the emitted values into a function's results."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ...core import storage
from ...core.formats import Format
from ...core.layout import PLAIN
from ...core.numerics import measuring, noise, rounding, scaling
from ...core.numerics.unit_scale import has_unit_scale
from ...core.paths import Path
from ...core.scaled_array import ScaledArray
from ...core.xla.mesh import varying_axes
from ..plan.results import Export, Rounding
from .value import Value


def exported(value: Value, export: Export, path: Path, arguments: Sequence[Any], counters: Sequence[Any]) -> Any:
    """`counters` are the function's integer scalar results. With the path, they seed stochastic rounding."""
    if export.format is None:
        return jnp.asarray(value.wide)
    if export.rounding is Rounding.NEAREST:
        return _rounded_to_nearest(value.float32, export.format)
    old = None if export.argument is None else arguments[export.argument]
    like = PLAIN if old is None else old.layout
    stored = value.stored_as(export.format) if export.rounding is Rounding.STORED else None
    needs_unit_scale = has_unit_scale(export.format, like)
    if stored is not None and (stored.layout.is_parameter or not needs_unit_scale):
        result = storage.held_like(stored, like)
    else:
        # A stored value that a branch or a loop has dequantized fits its format as it is, but for a unit scale's range.
        x, may_not_fit = value.float32, export.rounding is Rounding.STOCHASTIC or needs_unit_scale
        result = storage.to_scaled(x, export.format, _seed(x, path, counters) if may_not_fit else None, like=like)
    return result if old is None else result.succeeding(old)


def _rounded_to_nearest(x: jax.Array, format: Format) -> ScaledArray:
    bound = measuring.measure(x)
    if varying_axes(x):  # one scale for all shards, so that it can leave `shard_map` replicated
        bound = lax.pmax(bound, varying_axes(x))
    return ScaledArray(*scaling.quantize(x, format, bound))


def _seed(x: jax.Array, path: Path, counters: Sequence[Any]) -> jax.Array:
    """There may be no step count, so the contents seed the noise too."""
    contents = jnp.sum(rounding.bits_of(x), dtype=jnp.int32)
    seeds = [noise.step_seed(number) for number in (contents, *counters)]
    return jnp.asarray(sum(seeds, noise.leaf_salt("/".join(path))))
