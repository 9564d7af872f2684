"""Transformers of four kinds, on one block with fused attention."""

from __future__ import annotations

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from .base import Model

_HEAD_WIDTH = 64


class Block(Model):
    """Attention, and then an MLP four times as wide. Its signature is that of a scan's body."""

    attention: Any = None
    is_causal: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, _: None = None) -> tuple[jax.Array, None]:
        x += self.attend(self.norm(x))
        return x + self.feed_forward(self.norm(x)), None

    @nn.nowrap
    def attend(self, x: jax.Array) -> jax.Array:
        """One matmul makes the queries, keys and values, as in GPT-2 and timm."""
        width = x.shape[-1]
        query, key, value = jnp.split(self.dense(3 * width)(x).reshape(*x.shape[:2], -1, _HEAD_WIDTH), 3, axis=2)
        mixed = jax.nn.dot_product_attention(query, key, value, is_causal=self.is_causal, implementation=self.attention)
        return self.dense(width)(mixed.reshape(x.shape))

    @nn.nowrap
    def feed_forward(self, x: jax.Array) -> jax.Array:
        return self.dense(x.shape[-1])(nn.gelu(self.dense(4 * x.shape[-1])(x)))


class ModulatedBlock(Block):
    """A DiT's: a condition shifts and scales each branch's input, and gates its output."""

    @nn.compact
    def __call__(self, x: jax.Array, condition: jax.Array) -> tuple[jax.Array, None]:  # type: ignore[override]
        for branch in (self.attend, self.feed_forward):
            shift, scale, gate = jnp.split(self.dense(3 * x.shape[-1])(nn.silu(condition))[:, None], 3, axis=-1)
            normed = nn.LayerNorm(use_bias=False, use_scale=False, dtype=self.dtype)(x)
            x += gate * branch(normed * (1 + scale) + shift)
        return x, None


class ExpertBlock(Block):
    """Each token goes to two gated experts. An expert has room for its even share, and drops the tokens past that."""

    experts: int = 16
    choices: int = 2

    @nn.nowrap
    def feed_forward(self, x: jax.Array) -> jax.Array:
        tokens = x.reshape(-1, x.shape[-1])
        weights, chosen = jax.lax.top_k(nn.softmax(nn.Dense(self.experts, use_bias=False)(tokens)), self.choices)
        room = chosen.size // self.experts

        order = jnp.argsort(chosen.ravel())
        starts = jnp.searchsorted(chosen.ravel()[order], jnp.arange(self.experts + 1), method="compare_all")
        places = starts[:-1, None] + jnp.arange(room)
        picks = order[jnp.minimum(places, chosen.size - 1)]
        gates = jnp.where(places < starts[1:, None], weights.ravel()[picks], 0).astype(x.dtype)

        rows = picks // self.choices
        gate, up = (self.each_expert(x.shape[-1], tokens[rows]) for _ in range(2))
        outputs = self.each_expert(x.shape[-1], nn.silu(gate) * up)
        return jnp.zeros_like(tokens).at[rows].add(outputs * gates[..., None]).reshape(x.shape)

    @nn.nowrap
    def each_expert(self, features: int, x: jax.Array) -> jax.Array:
        """A `Dense` layer for each, so that Flax's FP8 reaches the experts too."""
        stacked: Any = {"params": 0, nn.fp8_ops.OVERWRITE_WITH_GRADIENT: 0}
        layers = nn.vmap(nn.Dense, variable_axes=stacked, split_rngs={"params": True})
        return layers(features, use_bias=False, dtype=self.dtype, dot_general_cls=self.dot_general_cls)(x)


class _Fused(Model):
    attention: Any = None  # "cudnn" is fused, and needs a 16-bit `dtype`

    @nn.nowrap
    def options(self, is_causal: bool) -> tuple[Any, ...]:
        return self.dtype, self.dot_general_cls, self.mesh, self.attention, is_causal

    @nn.nowrap
    def positioned(self, x: jax.Array) -> jax.Array:
        return x + nn.Embed(x.shape[1], x.shape[2], dtype=self.dtype)(jnp.arange(x.shape[1]))

    @nn.nowrap
    def head(self, features: int, x: jax.Array) -> jax.Array:
        """Flax's FP8 leaves it alone, as we do."""
        return nn.Dense(features, dtype=self.dtype)(self.norm(x))


class GPT2(_Fused):
    """GPT-2 XL, under `scan` with `remat`."""

    layers: int = 48
    width: int = 1600
    vocabulary: int = 50304
    block: Any = Block

    @nn.compact
    def __call__(self, ids: jax.Array) -> jax.Array:
        x = self.positioned(nn.Embed(self.vocabulary, self.width, dtype=self.dtype)(ids))
        return self.head(self.vocabulary, self.stack(self.block, self.layers, True, self.options(is_causal=True), x))


class MixtureOfExperts(GPT2):
    layers: int = 12
    width: int = 2048
    block: Any = ExpertBlock


class ViT(_Fused):
    """ViT-L/16's layers, but fewer."""

    layers: int = 4
    width: int = 1024

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = self.positioned(self.dense(self.width)(_patches(images, 16)))
        return self.head(1000, self.stack(Block, self.layers, False, self.options(is_causal=False), x).mean(1))


class DiT(_Fused):
    """DiT-XL/2's layers, but fewer. It predicts the noise in each patch, given a class."""

    layers: int = 4
    width: int = 1152

    @nn.compact
    def __call__(self, inputs: tuple[jax.Array, jax.Array]) -> jax.Array:
        patches, condition = _patches(inputs[0], 2), nn.Embed(1000, self.width, dtype=self.dtype)(inputs[1])
        x = self.positioned(self.dense(self.width)(patches))
        for _ in range(self.layers):
            x, _ = ModulatedBlock(*self.options(is_causal=False))(x, condition)
        return self.head(patches.shape[-1], x)

    @nn.nowrap
    def loss(self, outputs: Any, targets: jax.Array) -> jax.Array:
        return optax.l2_loss(outputs.astype(jnp.float32), _patches(targets, 2)).mean()


def _patches(images: jax.Array, size: int) -> jax.Array:
    count, height, width, channels = images.shape
    grid = images.reshape(count, height // size, size, width // size, size, channels)
    return grid.swapaxes(2, 3).reshape(count, -1, size * size * channels)
