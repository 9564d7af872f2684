"""Thin subclasses of Flax's NNX layers, with the same arguments and parameter names."""

from __future__ import annotations

from typing import Any

import jax
from flax import nnx

from ..core.policy import Policy, PolicyLike
from ..core.scaled_array import dequantized, is_scaled
from ..core.tracing.markers import policy_scope
from ..transform.autoscale import Transform


class ScaleAware(nnx.Module):
    """Takes `ScaledArray` inputs and parameters, inside `autoscale` or outside it.

    Args:
      policy: what this layer computes in. By default it follows the enclosing `autoscale`, and computes in
        float32 outside one. How parameters are stored is the optimizer's business: see `Policy.override`.
    """

    def __init__(self, *args: Any, policy: PolicyLike | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.policy = None if policy is None else Policy.of(policy)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._under_policy("__call__", args, kwargs)

    def _under_policy(self, method: str, args: Any, kwargs: Any) -> Any:
        def stock(layer: ScaleAware, *args: Any, **kwargs: Any) -> Any:
            return getattr(super(), method)(*args, **kwargs)

        if self.policy is not None:
            return Transform(self.policy, plain_results=True)(policy_scope(self.policy)(stock))(self, *args, **kwargs)
        args, kwargs = jax.tree.map(
            dequantized, (args, kwargs), is_leaf=lambda x: is_scaled(x) or isinstance(x, nnx.Pytree)
        )
        return stock(self, *args, **kwargs)


class Linear(ScaleAware, nnx.Linear):
    """`flax.nnx.Linear`, scale-aware."""


class LinearGeneral(ScaleAware, nnx.LinearGeneral):
    """`flax.nnx.LinearGeneral`, scale-aware."""


class Conv(ScaleAware, nnx.Conv):
    """`flax.nnx.Conv`, scale-aware."""


class Embed(ScaleAware, nnx.Embed):
    """`flax.nnx.Embed`, scale-aware."""

    def attend(self, query: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        return self._under_policy("attend", (query,), kwargs)


class LayerNorm(ScaleAware, nnx.LayerNorm):
    """`flax.nnx.LayerNorm`, scale-aware."""


class RMSNorm(ScaleAware, nnx.RMSNorm):
    """`flax.nnx.RMSNorm`, scale-aware."""


class BatchNorm(ScaleAware, nnx.BatchNorm):
    """`flax.nnx.BatchNorm`, scale-aware."""


class MultiHeadAttention(ScaleAware, nnx.MultiHeadAttention):
    """`flax.nnx.MultiHeadAttention`, scale-aware."""
