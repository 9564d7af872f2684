"""`Moment`: a moment under `packed=True`, as codes and scales that any trainer can shard and save."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from . import storage
from .formats import Format
from .numerics.folding import Fold
from .policy import Policy
from .scaled_array import ScaledArray, dequantized, is_quantized
from .xla.mesh import shard_like

POLICY_TAG = "scaled_training_policy"  # in the metadata of a moment's NNX variables, which outlasts `nnx.split`
_BLOCK_SIZE = 32


@jax.tree_util.register_pytree_with_keys_class
class Moment(ScaledArray):
    """The packed moment of a plain parameter.

    Invariants:
      * Its leaves are plain arrays of the parameter's rank, folded so that the parameter's `PartitionSpec` fits each.
      * So it has no guard and no scalar scale: its scales are for blocks, and bfloat16 and float32 have none.
      * For a parameter that is an NNX variable, each leaf is in a variable of its own, as `nnx.Optimizer` needs.
      * `is_scaled` is false for it. It crosses `autoscale` leaf by leaf, and the optimizer reads it inside.
    """

    __slots__ = ("folds",)
    folds: tuple[Fold, ...]  # one for each leaf

    @staticmethod
    def suitable(format: Format) -> Format:
        """The format, or the nearest one that a `Moment` can have."""
        if format.ceiling is None:
            return Format(format.dtype)
        return Format(format.dtype, format.block[-1] if format.block else _BLOCK_SIZE, signed=format.signed)

    @classmethod
    def folding(cls, x: ScaledArray, parameter: jax.Array) -> Moment:
        """x, whose format is `suitable`, as the moment of this parameter."""
        parts = [x.data] if x.format.ceiling is None else [x.data, x.raw_scale]
        folds = tuple(Fold.plan(part.shape, x.shape) for part in parts)
        leaves = [shard_like(fold.fold(part), parameter) for fold, part in zip(folds, parts, strict=True)]
        return cls.tree_unflatten((x.layout, folds), leaves)

    def in_variables(self, variable: nnx.Variable[Any], policy: Policy) -> Moment:
        """With each leaf in a copy of its parameter's variable."""
        return jax.tree.map(lambda leaf: variable.copy(leaf, **{POLICY_TAG: policy}), self)

    def like_parameter(self, x: jax.Array) -> Any:
        """x, in a variable if the parameter is in one."""
        if not isinstance(self.data, nnx.Variable):
            return x
        metadata = self.data.get_metadata()
        del metadata[POLICY_TAG]
        return type(self.data).from_metadata(x, metadata)

    def unfolded(self) -> ScaledArray:
        leaves = jax.tree.leaves(self)
        if self.block_size is not None and leaves[-1].dtype != np.uint8:
            raise ValueError("This moment's scales have been computed with. Use st.tree.map, or st.asarray first.")
        data, *scale = (fold.unfold(leaf) for fold, leaf in zip(self.folds, leaves, strict=True))
        return ScaledArray.of(self.layout, data, scale[0] if scale else self.raw_scale)

    def holding(self, x: Any) -> Moment:
        """An array or a `ScaledArray`, in this moment's format and shapes. Converting it rounds to nearest."""
        x = storage.in_format(x, self.format)
        leaves, treedef = jax.tree.flatten(self)
        parts = zip(self.folds, x.parts().values(), leaves, strict=False)
        return jax.tree.unflatten(treedef, [shard_like(fold.fold(part), leaf) for fold, part, leaf in parts])

    def parts(self) -> dict[str, Any]:
        return {"data": self.data, "scale": self.raw_scale} if len(self.folds) == 2 else {"data": self.data}

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        keys = map(jax.tree_util.GetAttrKey, ("data", self.layout.scale_key))
        return list(zip(keys, self.parts().values(), strict=False)), (self.layout, self.folds)

    def tree_flatten(self) -> tuple[Any, Any]:
        return tuple(self.parts().values()), (self.layout, self.folds)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Sequence[Any]) -> Moment:
        data, *scale = children
        layout, folds = static
        moment = cls.of(layout, data, scale[0] if scale else np.float32(1))
        moment.folds = folds
        return moment

    def __reduce__(self) -> Any:
        children, static = self.tree_flatten()
        return Moment.tree_unflatten, (static, children)

    @property
    def shape(self) -> tuple[int, ...]:
        unfolded = jax.ShapeDtypeStruct(self.folds[0].unfolded_shape(self.data.shape), self.data.dtype)
        return self.layout.shape(unfolded)

    def __jax_array__(self) -> jax.Array:
        return dequantized(self.unfolded())

    def __setitem__(self, index: Any, value: Any) -> None:
        raise TypeError("An optimizer's moment can't be assigned to.")


def is_moment(x: Any) -> bool:
    return isinstance(x, Moment)


def asarray(tree: Any) -> Any:
    """Turns each `ScaledArray` into a plain float32 array. Other leaves pass through."""

    def read(x: Any) -> Any:
        return x.like_parameter(x.__jax_array__()) if is_moment(x) else dequantized(x)

    return jax.tree.map(read, tree, is_leaf=is_quantized)
