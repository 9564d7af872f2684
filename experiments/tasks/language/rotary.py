"""Rotary position embeddings, and the ways of stretching them over a longer context."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class Rotary:
    """Feature `i` of a head and feature `i + half` turn together, by `frequencies[i]` radians for each position."""

    frequencies: tuple[float, ...]
    gain: float = 1.0

    def __call__(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        """Turns `(batch, length, heads, features)`."""
        angles = positions[..., None, None] * np.array(self.frequencies, np.float32)
        cos, sin = self.gain * jnp.cos(angles), self.gain * jnp.sin(angles)
        first, second = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


def plain(features: int, theta: float) -> Rotary:
    return linear(features, theta, 1.0)


def linear(features: int, theta: float, factor: float) -> Rotary:
    """Slows every pair by `factor`."""
    return _slowed(features, theta, factor, share=np.ones(features // 2))


def llama3(features: int, theta: float, factor: float, length: int, slow_turns: float, fast_turns: float) -> Rotary:
    """Slows the pairs that made fewer than `slow_turns` in the original `length`, and none that made `fast_turns`."""
    turns = _frequencies(features, theta) * length / (2 * math.pi)
    return _slowed(features, theta, factor, share=np.interp(turns, [slow_turns, fast_turns], [1, 0]))


def yarn(
    features: int, theta: float, factor: float, length: int, slow_turns: float, fast_turns: float, whole_pairs: bool
) -> Rotary:
    """As `llama3`, but the pairs in between are blended by their index (arXiv 2309.00071)."""
    first, last = (features / 2 * math.log(length / (2 * math.pi * turns), theta) for turns in (fast_turns, slow_turns))
    if whole_pairs:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, features - 1)
    share = (np.arange(features // 2) - first) / (last - first or 1e-3)
    return _slowed(features, theta, factor, share=share.clip(0, 1))


def _frequencies(features: int, theta: float) -> np.ndarray:
    return theta ** -(np.arange(0, features, 2) / features)


def _slowed(features: int, theta: float, factor: float, share: np.ndarray) -> Rotary:
    return Rotary(tuple((_frequencies(features, theta) * (1 - share + share / factor)).tolist()))
