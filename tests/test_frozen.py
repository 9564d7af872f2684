"""Frozen parameters are stored once, and the step does nothing for them."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization

import scaled_training as st
from support import E4M3, MLP, assert_same_bits, classification, equations, l2_error, normal, operand_types

X = normal(0, 16, 64)
PARAMS, LOSS = classification(MLP(width=64), X)
FOUR_BITS = dataclasses.replace(st.Policy.of("fp8"), frozen=st.Policy.of("nvfp4").operands)


def create(policy="fp8", params=PARAMS, frozen=("hidden",), tx=None):
    return st.TrainState.create(apply_fn=None, params=params, tx=tx or optax.adamw(1e-2), policy=policy, frozen=frozen)


def explicit_step(state):
    loss, grads = st.value_and_grad(LOSS, policy=state.policy)(state.params, X)
    return state.apply_gradients(grads=grads), loss


@st.autoscale
def flax_step(state):
    loss, grads = jax.value_and_grad(LOSS)(state.params, X)
    return state.apply_gradients(grads=grads), loss


def nbytes(tree):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


@pytest.mark.parametrize(
    ("policy", "step", "size"),
    [("fp8", explicit_step, 1), ("fp8", flax_step, 1), ("fp16", flax_step, 2), (FOUR_BITS, flax_step, 9 / 16)],
)
def test_their_bits_never_change_and_the_rest_trains(policy, step, size):
    state = start = create(policy)
    assert nbytes(state.params["hidden"]["kernel"]) == 64 * 64 * size + 8  # a guard
    assert nbytes(state.opt_state) == nbytes(create(policy, {"head": PARAMS["head"]}, ()).opt_state)
    compiled, losses = jax.jit(step).lower(state).compile(), []
    for _ in range(20):
        state, loss = compiled(state)
        losses.append(loss)
    assert_same_bits(state.params["hidden"], start.params["hidden"])
    assert losses[-1] < 0.5 * losses[0]
    assert_same_bits(serialization.from_bytes(start, serialization.to_bytes(state)), state)


@pytest.mark.parametrize("step", [explicit_step, flax_step])
def test_they_reach_the_matmul_as_stored_and_have_no_gradient(step):
    state = create()
    assert len(list(equations(jax.make_jaxpr(step)(state).jaxpr, "dot_general"))) == 3 * 2  # each on two platforms
    grads = st.grad(LOSS, policy="fp8")(state.params, X)
    assert not np.any(grads["hidden"]["kernel"]) and np.any(grads["head"]["kernel"])
    kernel = state.params["hidden"]["kernel"]
    for fn in (lambda x, w: x @ w, lambda x, w: x @ w.T):
        assert st.report(fn, policy="fp8")(X, kernel).measured_rescales == 1  # for x


def test_a_frozen_gradient_is_not_summed_over_a_loop_nor_clipped_with_the_rest():
    def loss(params, xs):
        return jax.lax.scan(lambda total, x: (total + LOSS(params, x), None), 0.0, xs)[0]

    state = create("fp32", tx=optax.chain(optax.clip_by_global_norm(1e-3), optax.sgd(1.0)))
    assert len(operand_types(st.grad(loss, policy="fp32"), state.params, X[None])) == 3
    new = state.apply_gradients(grads=jax.grad(LOSS)(PARAMS, X))
    assert st.tree.norm(st.tree.map(jnp.subtract, new.params, state.params)) == pytest.approx(1e-3, rel=1e-3)


@pytest.mark.parametrize("policy", ["fp8", "fp16"])
def test_one_that_is_already_e4m3_is_kept(policy):
    kernel = PARAMS["hidden"]["kernel"]
    for given in (st.as_scaled_array(kernel, E4M3, block_size=32), kernel.astype(E4M3)):
        stored = create(policy, {**PARAMS, "hidden": {"kernel": given}}).params["hidden"]["kernel"]
        assert_same_bits(stored.data, given.data if isinstance(given, st.ScaledArray) else given)
        np.testing.assert_array_equal(stored, given.astype(np.float32))


@pytest.mark.parametrize("frozen", [["base"], nnx.Not(nnx.LoRAParam), nnx.PathContains("base")])
def test_nnx_takes_patterns_and_filters(frozen):
    class Model(nnx.Module):
        def __init__(self):
            rngs = nnx.Rngs(0)
            self.base, self.adapter = nnx.Linear(64, 64, rngs=rngs), nnx.LoRA(64, 4, 64, rngs=rngs)

        def __call__(self, x):
            return jnp.mean((self.base(x) + self.adapter(x)) ** 2)

    model = Model()
    graphdef, params = nnx.split(model)
    state = st.nnx.TrainState.create(graphdef, params=params, tx=optax.adam(1e-2), policy="fp8", frozen=frozen)
    optimizer = st.nnx.Optimizer(model, optax.adam(1e-2), policy="fp8", frozen=frozen)
    assert_same_bits(jax.tree.leaves(nnx.state(model)), jax.tree.leaves(state.params))
    assert model.base.kernel.get_value().data.dtype == E4M3
    assert nbytes(optimizer.opt_state) == nbytes(state.opt_state) < 64 * 64

    @nnx.jit
    def step(model, optimizer):
        loss, grads = st.value_and_grad(Model.__call__, policy="fp8")(model, X)
        optimizer.update(model, grads)
        return loss, jnp.abs(grads.base.kernel[...]).max()

    losses, gradients = zip(*(step(model, optimizer) for _ in range(10)), strict=True)
    assert losses[-1] < 0.8 * losses[0] and not any(gradients)
    assert_same_bits(model.base.kernel.get_value(), state.params.base.kernel.get_value())


def test_a_scanned_stack_keeps_its_gains_wide():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return x + nn.Dense(64)(nn.LayerNorm()(x)), None

    model = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)()
    params = jax.jit(model.init)(jax.random.key(0), X, None)["params"]
    state = create(params=params, frozen="*")
    assert [str(x.format) for x in jax.tree.leaves(state.params, lambda x: isinstance(x, st.ScaledArray))] == [
        "float32", "e4m3", "float32", "float32",
    ]  # fmt: skip
    report = st.report(lambda params: model.apply({"params": params}, X, None)[0], policy="fp8")(state.params)
    assert report.measured_rescales == 1
    assert l2_error(st.asarray(state.params), params) < 0.03


def test_bad_patterns_are_refused():
    with pytest.raises(ValueError, match=r"frozen pattern 'hiden' matches no parameter.*hidden"):
        create(frozen=["hiden"])
    with pytest.raises(ValueError, match="matches no parameter"):
        create(frozen=[("hidden", 0)])
    with pytest.raises(TypeError, match="takes patterns"):
        create(frozen=PARAMS)
