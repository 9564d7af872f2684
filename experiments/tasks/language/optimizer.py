"""AdamW, with clipping and a schedule."""

import functools
from typing import Any

import jax
import optax
from ml_collections import ConfigDict

from ...workdir.tensors import path_of


def adamw(config: ConfigDict, total_steps: int) -> optax.GradientTransformation:
    tx = optax.adamw(
        learning_rate_schedule(config, total_steps),
        b1=config.b1,
        b2=config.b2,
        weight_decay=config.weight_decay,
        mask=functools.partial(jax.tree.map_with_path, _decays),
    )
    return optax.chain(optax.clip_by_global_norm(config.max_grad_norm), tx) if config.max_grad_norm else tx


def learning_rate_schedule(config: ConfigDict, total_steps: int) -> optax.Schedule:
    """A linear warm-up whose first step already learns, then a cosine that ends with the schedule or the run."""
    length = max(1, config.schedule_steps or total_steps)
    warmup_steps = int(config.warmup_fraction * length)
    return optax.warmup_cosine_decay_schedule(
        init_value=config.learning_rate / (warmup_steps + 1),
        peak_value=config.learning_rate,
        warmup_steps=warmup_steps,
        decay_steps=length,
        end_value=config.learning_rate * config.final_learning_rate_fraction,
    )


def _decays(keys: Any, leaf: Any) -> bool:
    """Biases and norms don't. Their names tell them, as stacked layers make matrices of them."""
    return leaf.ndim > 1 and path_of(keys)[-1] not in ("bias", "scale")
