"""Seeded random programs, on inputs of any magnitude from 2^-40 to 2^40."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import scaled_training as st
from scaled_training.transform.autoscale import Transform
from scaled_training.transform.observer import Observer
from support import assert_same_bits, l2_error, normal, scaled, values, worst_error

SIZE = 6
ORDER = np.array([3, 0, 5, 5, 1, 2])

# On positive entries nothing cancels, so each of these is well conditioned. Each gives an operation, and its
# result's exponent from its operands'.
OPERATIONS = [
    (lambda a, b: a + b, max),
    (lambda a, b: a - (-b), max),
    (lambda a, b: a * b, lambda a, b: a + b),
    (lambda a, b: a / b, lambda a, b: a - b),
    (lambda a, b: a @ b, lambda a, b: a + b + 3),
    (lambda a, b: lax.conv(a[None], b[:, :, None], (1,), "SAME")[0], lambda a, b: a + b + 3),
    (jnp.maximum, max),
    (jnp.minimum, min),
    (lambda a, b: a.at[ORDER].add(b), max),
    (lambda a, b: jnp.concatenate([a, b])[:SIZE], lambda a, b: a),
    (lambda a, b: jnp.where(np.eye(SIZE, dtype=bool), a + b, b + a * 3), max),
    (lambda a, b: lax.scan(lambda total, row: (total + row,) * 2, a[0], b)[1], max),
    (lambda a, b: lax.cond(ORDER[0] > jnp.arange(2).sum(), lambda: b * 2, lambda: a), lambda a, b: b + 1),
    (lambda a, b: jax.grad(lambda a: jnp.sum((a @ b) * a))(a), lambda a, b: a + b + 4),
    (lambda a, b: jnp.sqrt(a), lambda a, b: a / 2),
    (lambda a, b: a**2, lambda a, b: 2 * a),
    (lambda a, b: a * 1e6, lambda a, b: a + 20),
    (lambda a, b: a.T[ORDER] / 1e6, lambda a, b: a - 20),
    (lambda a, b: jnp.cumsum(a, 0), lambda a, b: a + 2),
    (lambda a, b: jnp.sort(a), lambda a, b: a),
    (lambda a, b: lax.reduce_window(a, 0.0, lax.add, (2, 2), (1, 1), "SAME"), lambda a, b: a + 2),
    (lambda a, b: a / a.sum(0), lambda a, b: -3),
    (lambda a, b: jax.nn.softmax(a / a.max()), lambda a, b: -3),
]


def random_program(rng, length=14):
    """A function that returns every intermediate value, and inputs on which they all stay within float32."""
    exponents = list(rng.uniform(-40, 40, 3))
    inputs = [np.float32(rng.uniform(0.5, 1, (SIZE, SIZE)) * 2.0**exponent) for exponent in exponents]
    steps = []
    while len(steps) < length:
        operation, exponent_of = OPERATIONS[rng.integers(len(OPERATIONS))]
        first, second = rng.permutation(
            [rng.integers(max(0, len(exponents) - 3), len(exponents)), rng.integers(len(exponents))]
        )
        if abs(exponent := exponent_of(exponents[first], exponents[second])) < 90:
            steps.append((operation, first, second))
            exponents.append(exponent)

    def program(*arrays):
        for operation, first, second in steps:
            arrays = (*arrays, operation(arrays[first], arrays[second]))
        return arrays[3:]

    return program, values(scaled(inputs))


class LargestData(Observer):
    """Sees the data of every value that a rule rounds."""

    def __init__(self):
        self.seen = []

    def rounded(self, step, role, format, parts):
        _, value, scale = parts()
        jax.debug.callback(lambda value, scale: self.seen.append(np.abs(value).max() / scale), value, scale)


@pytest.mark.parametrize("seed", range(12))
def test_no_rule_overflows_and_results_match_plain_jax(seed):
    program, inputs = random_program(np.random.default_rng(seed))
    want = jax.jit(program)(*inputs)
    assert worst_error(jax.jit(st.autoscale(program, policy="fp32"))(*scaled(inputs)), want) < 2e-5

    data = LargestData()
    got = jax.jit(Transform(st.Policy.of("fp16"), strict=True, observer=data)(program))(*scaled(inputs))
    jax.effects_barrier()
    assert worst_error(got, want) < 1e-2
    assert max(data.seen + [np.abs(x.data).max() for x in got]) <= 2**14


# Each keeps its result near 1 in size, so that errors add up and don't multiply.
LAYERS = [
    lambda x, w: jnp.tanh(x @ w),
    lambda x, w: x + jax.nn.gelu(jax.nn.standardize(x) @ w) @ w.T / 2,
    lambda x, w: jax.nn.silu(x @ w) * (x @ w.T) + x,
    lambda x, w: jax.nn.softmax(x @ w @ x.T / 6) @ x + x,
    lambda x, w: x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True)) * (1 + w[0]),
    lambda x, w: jnp.sin(x @ w) + jnp.roll(x, 1, 0),
    lambda x, w: x + lax.conv(x.T[None], jnp.stack([w, w.T], -1) / 2, (1,), "SAME")[0].T,
    lambda x, w: jnp.concatenate([x[:, :16] @ w[:16, :16], jax.nn.softplus(x[:, 16:])], 1),
    lambda x, w: x + jnp.einsum("bij,bjk->bik", x.reshape(2, 16, 32), jnp.stack([w, -w])).reshape(x.shape) / 2,
]
WRAPPERS = [
    lambda layer: layer,
    jax.checkpoint,
    lambda layer: lambda x, w: lax.scan(lambda x, w: (layer(x, w), None), x, jnp.stack([w, w.T]))[0],
    lambda layer: lambda x, w: lax.fori_loop(0, 2, lambda _, x: jax.checkpoint(layer)(x, w), x),
    lambda layer: lambda x, w: lax.cond(x[0, 0] < 1e9, layer, lambda x, w: x, x, w),
    lambda layer: lambda x, w: jax.vmap(layer, (0, None))(jnp.stack([x, -x]), w)[0],
]
TOLERANCES = {"fp32": 1e-5, "fp16": 5e-3, "bf16": 4e-2, "fp8": 0.35, "mxfp8": 0.3}


@pytest.mark.parametrize("seed", range(6))
def test_gradients_match_plain_jax_under_every_preset(seed):
    rng = np.random.default_rng(seed)
    layers = [LAYERS[index] for index in rng.permutation(len(LAYERS))[:3]]
    layers = [WRAPPERS[rng.integers(len(WRAPPERS))](WRAPPERS[rng.integers(3)](layer)) for layer in layers[:1]] + [
        WRAPPERS[rng.integers(len(WRAPPERS))](layer) for layer in layers[1:]
    ]
    weights, x, factor = (
        [normal(seed + i, 32, 32) / 8 for i in range(3)],
        normal(99, 32, 32),
        2.0 ** rng.integers(-40, 40),
    )

    def loss(weights, x):
        for layer, w in zip(layers, weights, strict=True):
            x = layer(x, w)
        return factor * jnp.mean((x - 1) ** 2)

    want = jax.jit(jax.grad(loss, (0, 1)))(values(scaled(weights)), x)
    for policy, tolerance in TOLERANCES.items():
        got = jax.jit(st.grad(loss, (0, 1), policy=policy, strict=True))(scaled(weights), x)
        assert (policy != "fp32") * tolerance / 100 <= l2_error(got, want) < tolerance, policy


# Each would widen the products behind it, or change what is kept, if training depended on it.
LOGGED = [
    jnp.median,
    lambda x: x,
    lambda x: jnp.argmax(x, -1),
    lambda x: jax.nn.logsumexp(x, -1),
    lambda x: jnp.log(jnp.abs(x)).mean() + jnp.sin(x).sum(),
    lambda x: (10 * x).astype(jnp.int32),
    lambda x: jnp.tanh(x @ x.T) @ x,
    lambda x: x + np.float32(1e3) * np.eye(32, dtype=np.float32) + x,
]


@pytest.mark.parametrize("seed", range(4))
def test_unused_and_logged_values_change_no_bit_of_a_gradient(seed):
    rng = np.random.default_rng(seed)
    layers = [LAYERS[index] for index in rng.permutation(len(LAYERS))[:3]]
    extras = rng.permutation(len(LOGGED))[:6].reshape(3, 2)
    policy = ["fp8", "fp8", "bf16", "fp16"][seed]
    weights, x = {f"w{i}": normal(seed + i, 32, 32) / 8 for i in range(3)}, normal(99, 32, 32)

    def gradient(logs):
        def observed(layer, dropped, logged):
            def run(x, w):
                y = layer(x, w)
                return y, (LOGGED[dropped](y), LOGGED[logged](y))[1] if logs else None

            return run

        def loss(weights, x):
            first, second, third = (observed(layer, *extra) for layer, extra in zip(layers, extras, strict=True))
            x, a = first(x, weights["w0"])
            x, b = jax.checkpoint(second)(x, weights["w1"])
            x, c = lax.scan(third, x, jnp.stack([weights["w2"], weights["w2"].T]))
            return jnp.mean((x @ weights["w0"] - 1) ** 2), (a, b, c)

        differentiate = jax.grad(loss, has_aux=True)
        return jax.jit(st.grad(loss, has_aux=True, policy=policy) if seed % 2 else st.autoscale(differentiate, policy))

    assert_same_bits(gradient(True)(weights, x)[0], gradient(False)(weights, x)[0])


def with_own_rule(layer):
    wrapped = jax.custom_vjp(layer)
    wrapped.defvjp(lambda *args: (layer(*args), args), lambda args, g: jax.vjp(layer, *args)[1](g), optimize_remat=True)
    return wrapped


@pytest.mark.parametrize("seed", range(8))
def test_wrapping_and_renaming_change_no_format_and_no_nan_vanishes(seed):
    rng, policy = np.random.default_rng(seed), ["fp8", "int8", "fp8", "mxfp8"][seed % 4]
    layers = [LAYERS[index] for index in rng.permutation(len(LAYERS))[:3]]
    wrapped = [
        wrap(layer)
        for wrap, layer in zip(rng.permutation([jax.checkpoint, with_own_rule, jax.jit]), layers, strict=True)
    ]
    plain_keys, other_keys = ["a", "b", "c", "x"], rng.permutation(["kernel", "embedding", "params", "bias"]).tolist()
    arrays = [normal(seed + i, 32, 32) / 8 for i in range(3)] + [normal(99, 32, 32)]

    def problem(layers, keys):
        def loss(params, batch):
            x = batch[keys[3]]
            for layer, key in zip(layers, keys, strict=False):
                x = layer(x, params[key])
            return jnp.mean((x - 1) ** 2), x

        return jax.grad(loss, has_aux=True), dict(zip(keys[:3], arrays, strict=False)), {keys[3]: arrays[3]}

    def formats(layers, keys):
        """A recomputation repeats a layer's forward formats."""
        fn, *args = problem(layers, keys)
        rows = st.plan(fn, policy)(*args).products
        owners = [keys.index(row["layer"]) if row["layer"] in keys else None for row in rows]
        return {(owner, row["direction"], row["lhs"], row["rhs"]) for owner, row in zip(owners, rows, strict=True)}

    assert formats(wrapped, other_keys) == formats(layers, plain_keys)

    arrays[rng.integers(4)][0, rng.integers(16)] = np.nan
    fn, *args = problem(wrapped, other_keys)
    got, want = jax.jit(st.autoscale(fn, policy=policy))(*args), jax.jit(fn)(*args)
    assert np.isnan(want[1]).any()
    for ours, plain in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert np.isnan(ours)[np.isnan(plain)].all()
