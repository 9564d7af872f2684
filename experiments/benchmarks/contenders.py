"""Each contender as a state and an AdamW step, written the way its own documentation recommends."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.training import dynamic_scale, train_state

import scaled_training as st

from .models import Model

Step = Callable[[Any, Any], tuple[Any, jax.Array]]
OPTIMIZER = optax.adamw(1e-3)


def _variables(model: Model, inputs: Any) -> Any:
    return jax.jit(model.init)(jax.random.key(0), inputs)


def _plain(model: Any, inputs: Any) -> tuple[Any, Step]:
    variables = _variables(model, inputs)
    # Flax's FP8 layers keep their scales in a second collection, which its TrainState looks for in `params`.
    is_nested = len(variables) > 1
    params = variables if is_nested else variables["params"]

    def step(state: Any, batch: Any) -> tuple[Any, jax.Array]:
        def loss(params: Any) -> jax.Array:
            return model.loss(model.apply(params if is_nested else {"params": params}, batch[0]), batch[1])

        value, grads = jax.value_and_grad(loss)(state.params)
        return state.apply_gradients(grads=grads), value

    return train_state.TrainState.create(apply_fn=model.apply, params=params, tx=OPTIMIZER), step


def _flax_bfloat16(model: Model, inputs: Any) -> tuple[Any, Step]:
    return _plain(model.clone(dtype=jnp.bfloat16), inputs)


def _flax_fp8(model: Model, inputs: Any) -> tuple[Any, Step]:
    return _plain(model.clone(dtype=jnp.bfloat16, dot_general_cls=nn.Fp8DirectDotGeneralOp), inputs)


def _qwix_fp8(model: Model, inputs: Any) -> tuple[Any, Step]:
    try:
        import qwix
    except ImportError as error:
        raise RuntimeError("Qwix isn't installed: pip install '.[benchmarks]'") from error
    rule = qwix.QtRule(weight_qtype=jnp.float8_e4m3fn, act_qtype=jnp.float8_e4m3fn, bwd_qtype=jnp.float8_e5m2)
    return _plain(qwix.quantize_model(model.clone(dtype=jnp.bfloat16), qwix.QtProvider([rule])), inputs)


def _flax_float16(model: Model, inputs: Any) -> tuple[Any, Step]:
    model = model.clone(dtype=jnp.float16)

    def step(pair: Any, batch: Any) -> tuple[Any, jax.Array]:
        state, scaler = pair
        differentiate = scaler.value_and_grad(
            lambda params: model.loss(model.apply({"params": params}, batch[0]), batch[1])
        )
        scaler, is_finite, value, grads = differentiate(state.params)
        kept = jax.tree.map(functools.partial(jnp.where, is_finite), state.apply_gradients(grads=grads), state)
        return (kept, scaler), value

    scaler = jax.tree.map(jnp.asarray, dynamic_scale.DynamicScale())
    return (_plain(model, inputs)[0], scaler), step


def ours(policy: st.Policy | str, model: Model, inputs: Any) -> tuple[Any, Step]:
    def step(state: Any, batch: Any) -> tuple[Any, jax.Array]:
        def loss(params: Any) -> jax.Array:
            return model.loss(model.apply({"params": params}, batch[0]), batch[1])

        value, grads = st.value_and_grad(loss, policy=state.policy)(state.params)
        return state.apply_gradients(grads=grads), value

    params = _variables(model, inputs)["params"]
    return st.TrainState.create(apply_fn=model.apply, params=params, tx=OPTIMIZER, policy=policy), step


def failure(name: str, error: Exception) -> dict[str, Any]:
    """The row of a contender that can't run a model, which is a result too."""
    return {"contender": name, "error": f"{type(error).__name__}: {error}".splitlines()[0]}


POLICIES = ("auto", *st.Policy.presets())
BASELINE, MIXED_PRECISION = "float32", "flax-bfloat16"
CONTENDERS: dict[str, Callable[[Model, Any], tuple[Any, Step]]] = {
    BASELINE: _plain,
    MIXED_PRECISION: _flax_bfloat16,
    "flax-float16": _flax_float16,
    "flax-fp8": _flax_fp8,
    "qwix-fp8": _qwix_fp8,
    **{policy: functools.partial(ours, policy) for policy in POLICIES},
}
NARROW_PRESETS = tuple(name for name in st.Policy.presets() if st.Policy.of(name).operands.bits < 32)
USUAL_CONTENDERS = (MIXED_PRECISION, "flax-float16", "flax-fp8", "qwix-fp8", "auto", *NARROW_PRESETS)
