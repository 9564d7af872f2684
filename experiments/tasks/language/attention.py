"""Causal attention over packed rows or a cache, in memory that is linear in the length."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

from .chunks import map_chunks

_CHUNK_QUERIES = 512  # In a long context, the scores of all queries would outweigh the rest of a layer.
_FUSED_CHUNK_QUERIES = 2048  # A fused kernel holds no scores, but it reads a mask.
_LARGEST_FUSED_HEAD = 128


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Context:
    """Where the tokens of a call stand. A token attends to itself and to those before it that haven't ended."""

    positions: jax.Array  # (batch or 1, length), counted from the start of each token's document
    ends: jax.Array | None = None  # (batch, length): for each token, the index of the first that can't see it
    start: jax.Array | int = 0  # With a cache, the first token's place in it.
    is_fused: bool = dataclasses.field(default=False, metadata={"static": True})  # See `has_fused_attention`.


def has_fused_attention(device: jax.Device) -> bool:
    """Whether it has cuDNN's kernel, as NVIDIA's cards do from Ampere on. That computes in bfloat16."""
    is_cuda = device.platform == "gpu" and "cuda" in device.client.platform_version.lower()
    return is_cuda and float(device.compute_capability) >= 8


def attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    context: Context,
    cache: jax.Array | None,
    dropout_key: jax.Array | None,
    dropout_rate: float,
) -> tuple[jax.Array, jax.Array | None]:
    """Attention on `(batch, length, heads, features)`, with the heads joined, and one layer's new cache."""
    _, length, _, features = query.shape
    places = context.start + jnp.arange(length)[None]
    if cache is not None:
        cache = jax.lax.dynamic_update_slice_in_dim(cache, jnp.stack([key, value]), context.start, axis=2)
        key, value = cache
    suits_the_kernel = length % 2 == 0 and features % 8 == 0 and features <= _LARGEST_FUSED_HEAD
    if context.is_fused and suits_the_kernel and cache is None and dropout_key is None:
        attended = _fused(query, key, value, places, context.ends)
    else:
        attended = _in_chunks(query, key, value, places, context.ends, dropout_key, dropout_rate)
    return attended.reshape(*query.shape[:2], -1), cache


def _mask(places: jax.Array, num_keys: int, ends: jax.Array | None) -> jax.Array:
    """`(batch or 1, 1, queries, keys)`: what the queries at these places may attend to."""
    places = places[:, None, :, None]
    is_earlier = jnp.arange(num_keys) <= places
    return is_earlier if ends is None else is_earlier & (places < ends[:, None, None, :])


def _in_chunks(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    places: jax.Array,
    ends: jax.Array | None,
    dropout_key: jax.Array | None,
    dropout_rate: float,
) -> jax.Array:
    count = query.shape[1] // _CHUNK_QUERIES

    def attend_chunk(index: jax.Array, query: jax.Array, places: jax.Array) -> jax.Array:
        return nnx.dot_product_attention(
            query,
            key,
            value,
            mask=_mask(places, key.shape[1], ends),
            dropout_rng=dropout_key if dropout_key is None or count <= 1 else jax.random.fold_in(dropout_key, index),
            dropout_rate=0.0 if dropout_key is None else dropout_rate,
            broadcast_dropout=False,
        )

    return map_chunks(attend_chunk, query, places, most=count)


def _fused(query: jax.Array, key: jax.Array, value: jax.Array, places: jax.Array, ends: jax.Array | None) -> jax.Array:
    dtype = query.dtype
    query, key, value = (x.astype(jnp.bfloat16) for x in (query, key, value))
    if ends is None:
        return jax.nn.dot_product_attention(query, key, value, is_causal=True, implementation="cudnn").astype(dtype)

    def attend_chunk(_: jax.Array, query: jax.Array, places: jax.Array) -> jax.Array:
        mask = _mask(places, key.shape[1], ends)
        return jax.nn.dot_product_attention(query, key, value, mask=mask, implementation="cudnn")

    return map_chunks(attend_chunk, query, places, most=query.shape[1] // _FUSED_CHUNK_QUERIES).astype(dtype)
