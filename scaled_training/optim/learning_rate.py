"""Refuses an optimizer for 16-bit parameters that has been wrapped without its learning rate."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
import optax

from ..core.scaled_array import is_quantized
from ..core.storage import has_16_bits
from ..transform.label.updates import WRAP_WHOLE_OPTIMIZER

# With no learning rate, a gradient of ones gives an update of about one, in the gradient's own direction.
_UNSCALED = 0.1


def check_learning_rate(tx: optax.GradientTransformation, params: Any) -> None:
    """An optimizer can't see what follows it in a chain. So it takes one step on a miniature of the parameters."""
    if not any(map(has_16_bits, jax.tree.leaves(params, is_leaf=is_quantized))):
        return
    ones = jax.tree.map(
        lambda x: np.ones(np.minimum(np.shape(x), 2).astype(int), np.float32), params, is_leaf=is_quantized
    )
    try:
        with jax.ensure_compile_time_eval():
            updates, _ = tx.update(ones, tx.init(ones), ones)
            means = [np.mean(np.asarray(update)) for update in jax.tree.leaves(updates)]
    except Exception:  # It needs the real shapes, or arguments that only its caller has.
        return
    if any(mean >= _UNSCALED for mean in means):
        raise ValueError(
            f"This optimizer follows the gradient uphill, so it has no learning rate. {WRAP_WHOLE_OPTIMIZER}"
        )
