"""What changes when only adapters are trained: what is frozen, in which precision, and what can't be learned."""

import dataclasses
from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np
from flax import nnx

import scaled_training as st

# In SmolLM2-135M-Instruct, untrained rows are 0.00 of the usual distance apart, and the chat's own tokens over 0.1.
_LEAST_DISTANCE = 0.05
_CHUNK_ROWS = 4096


def base_patterns(params: nnx.State) -> tuple[str, ...]:
    """Patterns for every parameter that is not an adapter's."""
    return tuple(sorted({str(path[-1]) for path, x in nnx.to_flat_state(params) if not isinstance(x, nnx.LoRAParam)}))


def adapted_policy(policy: st.Policy, head: str) -> st.Policy:
    """Spares the adapters' matmuls and the frozen head from 8 bits. The user's own overrides still win.

    A head is multiplied in 16 bits anyway, and an adapter's matmuls are too thin to gain from fewer.
    """
    spared = {head: st.Policy.of("fp16")} if policy.frozen.bits <= 8 else {}
    if policy.operands.bits <= 8:
        stored = {field: getattr(policy, field) for field in ("first_moment", "second_moment")}
        spared["lora"] = dataclasses.replace(st.Policy.of("bf16"), params=st.Format(jnp.float16), **stored)
    return dataclasses.replace(policy, overrides=(*spared.items(), *policy.overrides))


def untrained_tokens(head: np.ndarray, tokens: Iterable[int]) -> list[int]:
    """The tokens that a frozen head can't single out, as their rows are like another's, the mean row, or zero."""
    mean = head.mean(axis=0, dtype=np.float32)
    usual_distance = np.sqrt(2 * np.mean(_distances(head, mean) ** 2))
    untrained = []
    for token in tokens:
        row = head[token].astype(np.float32)
        distances = np.delete(_distances(head, row), token)
        nearest = min(distances.min(), np.linalg.norm(row - mean), np.linalg.norm(row))
        if nearest < _LEAST_DISTANCE * usual_distance:
            untrained.append(token)
    return untrained


def _distances(rows: np.ndarray, point: np.ndarray) -> np.ndarray:
    chunks = (rows[start : start + _CHUNK_ROWS].astype(np.float32) for start in range(0, len(rows), _CHUNK_ROWS))
    return np.concatenate([np.linalg.norm(chunk - point, axis=1) for chunk in chunks])
