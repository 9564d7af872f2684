"""Each rule against plain JAX, with the result's kind, so that a fall-back to float32 fails."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import scaled_training as st
from scaled_training.transform.table import operator_table
from support import equations, normal, operand_types, scaled, values, worst_error

INDICES = np.array([2, 0, 2])
WINDOW = ((2, 2), (2, 2), "VALID")


def max_pool(x):
    return lax.reduce_window(x, -np.inf, lax.max, *WINDOW)


def image(x):
    return x.reshape(1, 4, 2, 2)


KEEP_A_SCALE = {
    "moves": [
        lambda x, y: x.T.reshape(2, 8)[::-1],
        lambda x, y: jnp.broadcast_to(x[:, None], (4, 3, 4)),
        lambda x, y: jnp.tile(-jnp.abs(x), (2, 1)),
        lambda x, y: jnp.split(x, 2)[1],
        lambda x, y: jnp.unstack(x)[1],
        lambda x, y: x[INDICES],
        lambda x, y: jnp.take_along_axis(x, np.array([[1], [0], [3], [2]]), axis=1),
        lambda x, y: lax.dynamic_slice(x, (jnp.argmax(y[0]), 1), (2, 2)),
        lambda x, y: lax.stop_gradient(lax.optimization_barrier(x)),
    ],
    "orders": [
        lambda x, y: jnp.sort(x, axis=0),
        lambda x, y: lax.sort_key_val(x, y)[1],
        lambda x, y: lax.top_k(x, 2)[0],
        lambda x, y: x.max(0) - y.min(1),
        lambda x, y: lax.cummax(x) + lax.cummin(y, 1),
    ],
    "selects": [
        lambda x, y: jnp.concatenate([x, y, jnp.zeros((1, 4))]),
        lambda x, y: jnp.stack([x, y]),
        lambda x, y: lax.pad(x, 0.0, [(1, -1, 1), (0, 2, 0)]),
        lambda x, y: lax.dynamic_update_slice(x, y[:2, :2], (1, 1)),
        lambda x, y: jnp.where(x > y, x, y),
        lambda x, y: jax.nn.relu(x),
        lambda x, y: lax.clamp(-jnp.abs(y), x, jnp.abs(y)),
        lambda x, y: x.at[INDICES[:2]].set(y[:2]),
        lambda x, y: x.at[INDICES].add(y[:3]),
        lambda x, y: x.at[INDICES].max(y[:3]),
    ],
    "arithmetic": [
        lambda x, y: x + y,
        lambda x, y: 3.0 * x - y / 7.0,
        lambda x, y: jnp.zeros((4, 4)) + x * jnp.full((4, 4), 1e9),
        lambda x, y: x * y,
        lambda x, y: jnp.square(x),
        lambda x, y: jnp.sqrt(jnp.abs(x)),
        lambda x, y: jnp.cbrt(x) ** 3,
    ],
    "windows and sums": [
        lambda x, y: max_pool(x),
        lambda x, y: jax.vjp(max_pool, x)[1](y[:2, :2])[0],
        lambda x, y: jax.jvp(max_pool, (x,), (y,))[1],
        lambda x, y: lax.reduce_window(x, 0.0, lax.add, *WINDOW),
        lambda x, y: lax.cumsum(x, 1, reverse=True),
    ],
    "products": [
        lambda x, y: x @ y.T,
        lambda x, y: jnp.einsum("bij,bkj->kbi", x.reshape(2, 2, 4), y.reshape(2, 2, 4)),
        lambda x, y: jnp.tensordot(x.reshape(2, 2, 4), y.reshape(4, 2, 2), axes=((0, 1), (2, 1))),
        lambda x, y: lax.conv_general_dilated(image(x), y.reshape(2, 2, 2, 2), (1, 1), "SAME", feature_group_count=2),
        lambda x, y: lax.conv_general_dilated(image(x), y.reshape(2, 4, 2, 1), (1, 2), [(2, 1)] * 2, (2, 1), (2, 1)),
        lambda x, y: lax.conv_transpose(x.reshape(1, 8, 2), y.reshape(4, 2, 2), (2,), "SAME"),
    ],
}

RUN_WIDE = [
    lambda x, y: (jnp.exp(x), jnp.log1p(y * y), jnp.tanh(x), lax.erf(x), jnp.sin(x), jnp.arctan2(x, y)),
    lambda x, y: (x / y, x**-2, lax.rsqrt(x * x), jnp.abs(x) ** y, jnp.prod(x, 0), jnp.cumprod(y, 1), x.sum(0)),
    lambda x, y: (jnp.floor(3 * x), jnp.sign(x), x % 0.3, (3 * x).astype(jnp.int8), x.astype(jnp.bfloat16)),
    lambda x, y: (x > y, x == x.max(), jnp.argmin(x, 0), jnp.argsort(y), jnp.isfinite(x), jnp.ldexp(x, 3)),
    lambda x, y: (jnp.fft.fft(x), (x + 1j * y).conj(), jnp.linalg.solve(x + 4 * jnp.eye(4), y)),
]


def inputs(magnitude):
    """Values that float16 holds exactly, so that comparisons come out as in float32."""
    return values(scaled((normal(0, 4, 4) * magnitude, normal(1, 4, 4) * magnitude)))


@pytest.mark.parametrize("family", KEEP_A_SCALE)
@pytest.mark.parametrize(("policy", "tolerance"), [("fp32", 1e-6), ("fp16", 2e-3), ("bf16", 2e-2)])
def test_rules_match_plain_jax_at_any_magnitude(family, policy, tolerance):
    def every(x, y):
        return [fn(x, y) for fn in KEEP_A_SCALE[family]]

    plain, transformed = jax.jit(every), jax.jit(st.autoscale(every, policy=policy, strict=True))
    for magnitude in (2.0**-40, 1.0, 2.0**40):
        assert worst_error(transformed(*scaled(inputs(magnitude))), plain(*inputs(magnitude))) <= tolerance


def sent_type(fn):
    """The type in which the emitted program sends the function's result to another device."""
    sending = st.autoscale(lambda x, y: lax.all_gather(fn(x, y), "devices"))
    jaxpr = jax.make_jaxpr(sending, axis_env=[("devices", 2)])(*scaled(inputs(1.0)))
    (gather,) = equations(jaxpr.jaxpr, "all_gather")
    return gather.invars[0].aval.dtype


@pytest.mark.parametrize("fn", [fn for family in KEEP_A_SCALE.values() for fn in family])
def test_rules_keep_a_scale(fn):
    assert sent_type(fn) == jnp.float16


@pytest.mark.parametrize("fn", [lambda x, y: jnp.exp(x), lambda x, y: x / y, lambda x, y: x**-2])
def test_what_may_not_fit_one_scale_is_sent_wide(fn):
    assert sent_type(fn) == jnp.float32


@pytest.mark.parametrize("fn", [fn for i, fn in enumerate(KEEP_A_SCALE["moves"]) if i != 2])
def test_a_move_takes_the_narrow_data_to_the_matmul_unmeasured(fn):
    def multiplied(x, y):
        return jnp.sum(jnp.tensordot(fn(x, y), y, 0))

    jaxpr = jax.make_jaxpr(st.autoscale(multiplied))(*scaled(inputs(1.0))).jaxpr
    assert operand_types(st.autoscale(multiplied), *scaled(inputs(1.0))) == [("float16", "float16")]
    assert not list(equations(jaxpr, "reduce_max"))


@pytest.mark.parametrize("mode", ["fill", "clip", "promise_in_bounds"])
def test_a_scatter_of_one_entry_to_each_row(mode):
    def fn(x, y):
        columns = np.array([[3], [0], [-1], [1 if mode == "promise_in_bounds" else 7]])
        return jax.vjp(lambda x: jnp.take_along_axis(x, columns, 1, mode=mode), x)[1](y[:, :1])

    assert worst_error(jax.jit(st.autoscale(fn))(*inputs(1.0)), fn(*inputs(1.0))) == 0


@pytest.mark.parametrize("fn", RUN_WIDE)
def test_wide_rules_match_plain_jax(fn):
    got = jax.jit(st.autoscale(fn, strict=True))(*scaled(inputs(1.0)))
    assert worst_error(got, jax.jit(fn)(*inputs(1.0))) <= 1e-3


@pytest.mark.parametrize("policy", ["fp8", "mxfp8"])
def test_products_are_rounded_to_8_bits_and_no_further(policy):
    def every(x, y):
        return [fn(x, y) for fn in KEEP_A_SCALE["products"]]

    got = jax.jit(st.autoscale(every, policy=policy))(*scaled(inputs(1e-9)))
    for result, want in zip(got, jax.jit(every)(*inputs(1e-9)), strict=True):
        assert 3e-3 < worst_error(result, want) < 0.1


def test_scaled_and_plain_values_mix_in_either_order():
    def every(x, y):
        return x + y, x - y, x * y, x / y, x @ y, jnp.maximum(x, y), jnp.where(x > 0, x, y), jnp.concatenate([x, y])

    x, y = inputs(1e-12)[0], inputs(1e12)[1]
    transformed = jax.jit(st.autoscale(every))
    assert worst_error(transformed(scaled(x), y), every(x, y)) < 2e-3
    assert worst_error(transformed(y, scaled(x)), every(y, x)) < 2e-3


def test_the_operator_table_is_current():
    page = (Path(__file__).parents[2] / "docs" / "operators.md").read_text()
    assert operator_table() in page, "Paste the output of `python -m scaled_training.transform.table` into the page."
