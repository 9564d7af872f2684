"""What the benchmark's models share."""

from __future__ import annotations

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

CARDS_AXIS = "cards"


class Model(nn.Module):
    dtype: Any = None
    dot_general_cls: Any = None
    mesh: jax.sharding.Mesh | None = None

    @nn.nowrap
    def split(self, x: jax.Array) -> jax.Array:
        """On a mesh, each card keeps to its own examples, so that it is the weights that travel."""
        if self.mesh is None:
            return x
        return jax.lax.with_sharding_constraint(x, jax.NamedSharding(self.mesh, jax.P(CARDS_AXIS)))

    @nn.nowrap
    def dense(self, features: int, use_bias: bool = True) -> nn.Dense:
        return nn.Dense(features, use_bias, dtype=self.dtype, dot_general_cls=self.dot_general_cls)

    @nn.nowrap
    def norm(self, x: jax.Array) -> jax.Array:
        return nn.LayerNorm(dtype=self.dtype)(x)

    @nn.nowrap
    def stack(self, layer: Any, depth: int, is_scanned: bool, options: Any, x: jax.Array) -> jax.Array:
        """Layers in a row: unrolled, or under `scan` with `remat`."""
        if not is_scanned:
            for _ in range(depth):
                x, _ = layer(*options)(x)
            return x
        stacked: Any = {"params": 0, nn.fp8_ops.OVERWRITE_WITH_GRADIENT: 0}
        recomputed = nn.remat(layer, prevent_cse=False)
        layers = nn.scan(recomputed, variable_axes=stacked, split_rngs={"params": True}, length=depth)
        return layers(*options)(x, None)[0]

    @nn.nowrap
    def loss(self, outputs: Any, targets: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(outputs.astype(jnp.float32), targets).mean()
