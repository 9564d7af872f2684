"""Biases and gains are float32. A stack of them that a train state takes for a matrix is refused where it is used."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import scaled_training as st
from support import normal

X, SCORES = normal(0, 2, 5, 128), 0.1 * normal(1, 256, 128)
OFFSETS = np.random.default_rng(0).uniform(6.8, 7.05, (2, 128)).astype(np.float32)


def create(params, policy="fp8", frozen=()):
    return st.TrainState.create(apply_fn=None, params=params, tx=optax.adam(1e-3), policy=policy, frozen=frozen)


def route(offsets):
    """Each token's top 8 of 128 experts, and a loss that depends on them."""
    _, chosen = jax.lax.top_k(jax.nn.sigmoid(SCORES) + offsets, 8)
    return jnp.sum(jnp.take_along_axis(SCORES * offsets, chosen, -1) ** 2), jnp.sort(chosen)


def stacked_routes(params):
    losses, chosen = jax.lax.map(route, params["router"]["offsets"])
    return losses.sum(), chosen


@pytest.mark.parametrize("shape", [(128,), (1, 128)])
@pytest.mark.parametrize(("policy", "frozen"), [("fp8", ()), ("fp8", "*"), ("bf16", ()), ("fp8_minimal", ())])
def test_a_routers_bias_chooses_float32s_experts(policy, frozen, shape):
    state = create({"offsets": OFFSETS[0].reshape(shape)}, policy, frozen)
    _, chosen = jax.jit(st.autoscale(lambda state: route(state.params["offsets"])))(state)
    np.testing.assert_array_equal(chosen, route(OFFSETS[0])[1])
    moments = jax.tree.leaves(state.opt_state.inner_state[0][1:])
    assert [x.dtype for x in moments if x.ndim] == ([] if frozen else [np.float32] * 2)


@pytest.mark.parametrize("frozen", [(), "offsets"])
def test_a_stack_of_them_is_refused_with_the_override_that_mends_it(frozen):
    params = {"router": {"offsets": OFFSETS}}

    @jax.jit
    @st.autoscale
    def chosen(state):
        return jax.grad(stacked_routes, has_aux=True)(state.params)

    with pytest.raises(ValueError, match=r'test_vectors\.py.*override\(\{"router/offsets": "fp32"\}\)'):
        chosen(create(params, frozen=frozen))
    mended = create(params, st.Policy.of("fp8").override({"router/offsets": "fp32"}), frozen)
    np.testing.assert_array_equal(chosen(mended)[1], stacked_routes(params)[1])


def planned(fn, shape, **options):
    state = jax.eval_shape(lambda: create({"w": jnp.ones(shape)}, **options))
    return jax.eval_shape(st.autoscale(lambda params: fn(params["w"])), state.params)


AS_VECTORS = {
    "indexed bias": (lambda w: X + w[1], (2, 128)),
    "scanned gain": (lambda w: jax.lax.scan(lambda x, gain: (x * (1 + gain), None), X, w)[0], (2, 128)),
    "loop's counter": (lambda w: jax.lax.fori_loop(0, 2, lambda layer, x: x * w[layer], X), (2, 128)),
    "taken bias": (lambda w: X + jnp.take(w, 1, axis=0), (2, 128)),
    "softplus": (lambda w: X * jax.nn.softplus(w[0]), (2, 128)),
    "einsum": (lambda w: jnp.einsum("...k,k->...k", X, w[0].astype(jnp.bfloat16)), (2, 128)),
    "for each head": (lambda w: X.reshape(2, 5, 4, 32) - w, (4, 32)),
    "for each expert": (lambda w: X + w[:, None], (2, 128)),
    "channels first": (lambda w: X / jnp.exp(w), (5, 1)),
    "rematerialized": (jax.grad(jax.checkpoint(lambda w: jnp.sin(X * w[0]).sum())), (2, 128)),
}


@pytest.mark.parametrize("name", AS_VECTORS)
def test_any_use_as_a_bias_or_gain_needs_more_than_8_bits(name):
    for options in ({"frozen": "w"}, {"policy": "fp8_minimal"}):
        with pytest.raises(ValueError, match=r'as a bias or a gain.*\{"w": "fp32"\}'):
            planned(*AS_VECTORS[name], **options)
    assert planned(*AS_VECTORS[name]).dtype == np.float32


AS_MATRICES = {
    "tied embedding": lambda w: (w[np.int32([[1], [2]])] + X) @ w.T,
    "one token": lambda w: X + w[jnp.argmax(X[0, 0, :8])],
    "decoded position": lambda w: jax.lax.fori_loop(0, 8, lambda position, x: x + w[position], X[:, :1]),
    "table of positions": lambda w: X + w[:5],
    "merged adapter": lambda w: X @ (w + X[0, :2, :8].T @ X[1, :2]).T,
    "normalized weight": lambda w: X @ (w / jnp.linalg.norm(w, axis=0)).T + jnp.sum(w**2),
}


@pytest.mark.parametrize("name", AS_MATRICES)
def test_a_matrix_is_not_taken_for_one(name):
    fn = AS_MATRICES[name]
    assert planned(fn, (8, 128), frozen="w").shape == jax.eval_shape(fn, jnp.ones((8, 128))).shape


def test_a_row_that_an_argument_chooses_is_an_embedding():
    params = create({"w": jnp.ones((8, 128))}, frozen="w").params
    assert jax.eval_shape(st.autoscale(lambda params, row: X + params["w"][row]), params, np.int32(1)).shape == X.shape
