"""Thin subclasses of Flax's linen layers, with the same arguments and parameter names."""

from __future__ import annotations

from typing import Any

import flax.linen as linen

from ..core.policy import Policy, PolicyLike
from ..core.storage import asarray
from ..core.tracing import markers
from ..transform.autoscale import Transform


class ScaleAware(linen.Module):
    """Takes `ScaledArray` inputs and parameters, inside `autoscale` or outside it.

    Attributes:
      policy: what this layer computes in. By default it follows the enclosing `autoscale`, and is Flax's own
        layer outside one. How parameters are stored is the train state's business: see `Policy.override`.
    """

    policy: PolicyLike | None = None

    @linen.nowrap
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._under_policy("__call__", args, kwargs)

    @linen.nowrap
    def param(self, *args: Any, **kwargs: Any) -> Any:
        return asarray(super().param(*args, **kwargs))

    @linen.nowrap
    def _under_policy(self, method: str, args: Any, kwargs: Any) -> Any:
        args, kwargs = asarray((args, kwargs))
        stock = getattr(super(), method)
        if self.policy is None:
            return stock(*args, **kwargs)
        if markers.inside_autoscale() or self.scope is None or self.is_initializing():
            return markers.policy_scope(self.policy)(stock)(*args, **kwargs)

        # A transform needs a pure function, so a detached copy runs on this layer's variables.
        detached = self.clone(parent=None, policy=None)
        rngs = {name: self.make_rng(name) for name in self.scope.rngs}
        mutable = self.scope.mutable

        def apply(variables: Any, rngs: Any, args: Any, kwargs: Any) -> Any:
            return detached.apply(variables, *args, rngs=rngs, method=method, mutable=mutable or [], **kwargs)

        transform = Transform(Policy.of(self.policy), plain_results=True)
        result, changed = transform(markers.policy_scope(self.policy)(apply))(self.variables, rngs, args, kwargs)
        for collection, variables in changed.items():
            if collection != "params":
                for name, value in variables.items():
                    self.put_variable(collection, name, value)
        return result


class Dense(ScaleAware, linen.Dense):
    """`flax.linen.Dense`, scale-aware."""


class DenseGeneral(ScaleAware, linen.DenseGeneral):
    """`flax.linen.DenseGeneral`, scale-aware."""


class Conv(ScaleAware, linen.Conv):
    """`flax.linen.Conv`, scale-aware."""


class Embed(ScaleAware, linen.Embed):
    """`flax.linen.Embed`, scale-aware."""

    @linen.nowrap
    def attend(self, query: Any) -> Any:
        return self._under_policy("attend", (query,), {})


class LayerNorm(ScaleAware, linen.LayerNorm):
    """`flax.linen.LayerNorm`, scale-aware."""


class RMSNorm(ScaleAware, linen.RMSNorm):
    """`flax.linen.RMSNorm`, scale-aware."""


class BatchNorm(ScaleAware, linen.BatchNorm):
    """`flax.linen.BatchNorm`, scale-aware."""


class MultiHeadDotProductAttention(ScaleAware, linen.MultiHeadDotProductAttention):
    """`flax.linen.MultiHeadDotProductAttention`, scale-aware."""
