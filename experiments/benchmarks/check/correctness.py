"""The checks of one policy on the default device. Each compares compiled code with NumPy, or with plain float32 JAX."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import scaled_training as st
from scaled_training.core.hardware import chip_of

from ..compiled.hlo import read_entry
from ..compiled.roofline import kernels
from ..contenders import BASELINE, CONTENDERS, ours
from ..models import MLP

LONG_SUM, WHOLE_RESULT = 1 << 14, 2048
_NARROW_DOT = re.compile(r"dot_general.*: \(tensor<\S*x(?:i8|f8\w+)>, tensor<\S*x(?:i8|f8\w+)>\)")


class Result(NamedTuple):
    """`passed` is None if the check doesn't apply. `detail` gives the figure and its limit, or the reason."""

    passed: bool | None
    detail: str


Check = Callable[[st.Policy], Result]


def _normal(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def _error(got: Any, want: np.ndarray) -> float:
    return float(np.linalg.norm(np.asarray(got, np.float64) - want) / np.linalg.norm(want))


def _is_integer(format: st.Format) -> bool:
    return bool(jnp.issubdtype(format.dtype, jnp.integer))


def _matmul(policy: st.Policy, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.asarray(jax.jit(st.autoscale(jnp.matmul, policy=policy))(a, b))


def _three_products(policy: st.Policy) -> Any:
    """A compiled function that gives a layer's output, its input's gradient and its weight's."""

    def loss(params: Any, x: jax.Array, gradient: jax.Array) -> tuple[jax.Array, jax.Array]:
        output = x @ params["kernel"]
        return jnp.sum(output * gradient), output

    def products(kernel: jax.Array, x: jax.Array, gradient: jax.Array) -> tuple[jax.Array, ...]:
        (grads, input_gradient), output = st.grad(loss, (0, 1), has_aux=True, policy=policy)(
            {"kernel": kernel}, x, gradient
        )
        return output, input_gradient, grads["kernel"]

    return jax.jit(products)


def _rounded_rows(x: np.ndarray, format: st.Format) -> np.ndarray:
    """NumPy's rounding to the format's type, with each row scaled to fill it."""
    scale = np.abs(x).max(-1, keepdims=True) / (format.ceiling or 1)
    data = np.round(x / scale) if _is_integer(format) else (x / scale).astype(format.dtype)
    return data.astype(np.float64) * scale


def stored_values_are_rounded(policy: st.Policy) -> Result:
    """XLA may drop a narrowing cast that is undone at once."""
    x = np.random.default_rng(0).uniform(1, 1.4, (64, 64)).astype(np.float32)  # no scale makes any of these subnormal
    stored = policy.params, policy.first_moment, policy.second_moment
    formats = [format for format in stored if format.bits in (8, 16) and not _is_integer(format)]
    if not formats:
        return Result(None, "nothing is stored as a float of 8 or 16 bits")
    held = jax.jit(lambda x: [st.asarray(st.as_scaled_array(x, format)) for format in formats])(x)
    pairs = zip(held, formats, strict=True)
    wrong = sum(int(np.sum(np.asarray(got) != x.astype(format.dtype).astype(np.float32))) for got, format in pairs)
    return Result(wrong == 0, f"{wrong} entries differ from NumPy's")


def operands_are_rounded(policy: st.Policy) -> Result:
    """Each product's error is what rounding both its operands gives. With one left wide, it would be 0.71 of that."""
    if policy.operands.bits == 32:
        return Result(None, "the operands are float32")
    x, kernel, gradient = _normal(0, 256, 256), _normal(1, 256, 256), 1e-7 * _normal(2, 256, 256)
    results = _three_products(policy)(kernel, x, gradient)
    cases = [
        (results[0], x, kernel.T, policy.operands),
        (results[1], gradient, kernel, policy.gradient_operands),
        (results[2].T, gradient.T, x.T, policy.gradient_operands),
        (_matmul(policy, x[:1], kernel), x[:1], kernel.T, policy.operands),  # XLA writes this one as multiplications
    ]
    ratios = []
    for got, a, b, format in cases:
        exact = a.astype(np.float64) @ b.T
        expected = _rounded_rows(a, format) @ _rounded_rows(b, policy.operands).T
        ratios.append(_error(got, exact) / _error(expected, exact))
    # A scale that is a power of two, and stochastic rounding, each add to the error.
    passed = all(0.8 < ratio < 3 for ratio in ratios)
    return Result(passed, f"errors are {min(ratios):.2f} to {max(ratios):.2f} of NumPy's; the limits are 0.8 and 3")


def long_sums_are_whole(policy: st.Policy) -> Result:
    """A running sum in fewer bits than float32's drops its late terms, and one in int32 can overflow."""
    if _is_integer(policy.operands):
        # A Hadamard transform leaves a row's entries far below 127, so overflow takes more than 2^31 / 127^2 terms.
        a, limit = np.ones((2, 1 << 23), np.float32), 0.05
        b = a.T
        error = _error(_matmul(policy, a, b), a.astype(np.float64) @ b)
    else:
        # Every format holds these values. One row is repeated, so that NumPy has few sums to make.
        values = np.array([1, 1.5], np.float32)
        row, b = (np.random.default_rng(0).choice(values, shape) for shape in _long_sum_shapes())
        got, limit = _matmul(policy, np.broadcast_to(row, b.shape[::-1]), b), 1e-3
        error = _error(got, np.broadcast_to(row.astype(np.float64) @ b, got.shape))
    return Result(error < limit, f"sums of {len(b):,} terms are off by {error:.2g}; the limit is {limit}")


def _long_sum_shapes() -> tuple[tuple[int, ...], ...]:
    """Of a row, and of the matrix that it meets. On an accelerator, XLA splits the sums of a smaller result."""
    return (LONG_SUM,), (LONG_SUM, 128 if jax.default_backend() == "cpu" else WHOLE_RESULT)


def gemms_are_narrow(policy: st.Policy) -> Result:
    """XLA widens a matmul without a word where it finds no kernel. Only a GPU's compiled program shows its choice."""
    device = jax.local_devices()[0]
    if policy.operands.bits > 8:
        return Result(None, "the operands have more than 8 bits")
    if not chip_of(device).multiplies(policy.operands):
        return Result(None, f"this device has no unit for {policy.operands}")
    x = jax.ShapeDtypeStruct((2048, 2048), jnp.float32)
    lowered = _three_products(policy).lower(x, x, x)
    if device.platform == "gpu":
        compiled = kernels(read_entry(lowered.compile().as_text() or ""))
        count = sum(kernel.operand_type in ("f4", "f8", "s8") for kernel in compiled)
    else:
        count = len(_NARROW_DOT.findall(lowered.as_text()))
    return Result(count >= 3, f"{count} matmuls have operands of 8 bits or fewer; a layer needs 3")


def rows_are_independent(policy: st.Policy) -> Result:
    if policy.operands.bits > 8:
        return Result(None, "the operands have more than 8 bits")
    if policy.operands.scale:
        return Result(None, "the format has a scale for the whole tensor")
    x, kernel = _normal(0, 128, 256), _normal(1, 256, 128)
    padded = np.concatenate([x[:5], np.full_like(x[5:], 1e6)])
    changed = int(np.sum(_matmul(policy, x, kernel)[:5] != _matmul(policy, padded, kernel)[:5]))
    return Result(changed == 0, f"{changed} entries changed when the other rows became 1e6")


@functools.cache
def _losses(policy: st.Policy | None) -> tuple[float, float]:
    """The first and the last loss of a classifier that learns a random linear rule, from new examples at each step."""
    inputs = _normal(0, 200, 128, 32)
    labels = np.argmax(inputs @ _normal(1, 32, 10), -1).astype(np.int32)
    contender = CONTENDERS[BASELINE] if policy is None else functools.partial(ours, policy)
    state, step = contender(MLP(width=128), jnp.asarray(inputs[0]))
    step, losses = jax.jit(step), []
    for batch in zip(inputs, labels, strict=True):
        state, loss = step(state, batch)
        losses.append(float(loss))
    return losses[0], float(np.mean(losses[-20:]))


def training_follows_float32(policy: st.Policy) -> Result:
    (first, wanted), (_, last) = _losses(None), _losses(policy)
    share, limit = (first - last) / (first - wanted), 0.9 if policy.operands.bits == 4 else 0.98
    return Result(share > limit, f"the loss falls by {share:.3f} of float32's fall; the limit is {limit}")


CHECKS: dict[str, Check] = {
    "storage": stored_values_are_rounded,
    "rounding": operands_are_rounded,
    "long sums": long_sums_are_whole,
    "8-bit GEMMs": gemms_are_narrow,
    "rows apart": rows_are_independent,
    "training": training_follows_float32,
}
