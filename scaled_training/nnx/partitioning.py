"""Makes NNX's sharding metadata fit variables that hold a `ScaledArray`."""

from __future__ import annotations

import functools
from typing import Any

import jax
from flax import nnx

from ..core.scaled_array import is_scaled
from ..core.sharding import leaf_sharding
from ..optim.owners import map_with_owners


def is_variable(x: Any) -> bool:
    return isinstance(x, nnx.Variable)


@functools.cache
def _partitioned(base: Any) -> type:
    """NNX replaces a variable's value by one spec or one abstract array. A `ScaledArray` needs one for each part."""

    def replace(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self.copy(*(_for_each_part(self.get_raw_value(), x) for x in args), **kwargs)

    def set_value(self: Any, value: Any, **kwargs: Any) -> None:
        base.set_value(self, _for_each_part(self.get_raw_value(), value), **kwargs)

    def reduce(self: Any, _: Any) -> Any:
        return _blank, (base,), self.__getstate__()

    methods = {"replace": replace, "set_value": set_value, "__reduce_ex__": reduce}
    return type(base)(base.__name__, (base,), {"__slots__": (), "_is_partitioned": True, **methods})


def _for_each_part(held: Any, new: Any) -> Any:
    if is_scaled(held) and isinstance(new, jax.ShapeDtypeStruct) and new.sharding is not None:
        shardings = leaf_sharding(held, new.sharding)
        return jax.tree.map(
            lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), held, shardings
        )
    return leaf_sharding(held, new) if isinstance(new, jax.P) else new


def _blank(base: Any) -> Any:
    return object.__new__(_partitioned(base))


def fit_metadata(variable: Any) -> Any:
    """Gives a scaled variable that is meant for a mesh such a subclass of its type, in place."""
    is_stock = is_variable(variable) and not hasattr(type(variable), "_is_partitioned")
    has_mesh = is_stock and (variable.get_metadata().get("out_sharding") or not jax.sharding.get_abstract_mesh().empty)
    if has_mesh and is_scaled(variable.get_raw_value()):
        object.__setattr__(variable, "__class__", _partitioned(variable.__class__))
    return variable


def as_variables(opt_state: Any, params: Any) -> Any:
    """Each leaf as an `OptState`. One with a parameter's path and shape takes its metadata, and is sharded by it."""

    def wrap(leaf: Any, parameter: Any) -> Any:
        if parameter is None:
            return nnx.OptState(leaf)
        metadata = parameter.get_metadata()
        if "optimizer_sharding" in metadata:
            metadata["out_sharding"] = metadata.pop("optimizer_sharding")
        return _constrained(fit_metadata(nnx.OptState.from_metadata(leaf, metadata)))

    return map_with_owners(wrap, opt_state, params)


def _constrained(variable: Any) -> Any:
    metadata = variable.get_metadata()
    mesh: Any = metadata.get("mesh") or jax.sharding.get_abstract_mesh()
    if metadata.get("out_sharding") and metadata.get("eager_sharding") and not mesh.empty and mesh.are_all_axes_auto:
        shardings = nnx.get_named_sharding(variable, mesh).get_raw_value()
        variable.set_raw_value(jax.lax.with_sharding_constraint(variable.get_raw_value(), shardings))
    return variable
