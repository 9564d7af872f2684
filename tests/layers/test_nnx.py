import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization

import scaled_training as st
from support import TOKENS, assert_same_bits, normal, operand_types, scaled, values, worst_error

X, Y = normal(0, 2, 5, 8), normal(1, 2, 5, 3)
LAYERS = {
    "Linear": ((8, 4), {}, X),
    "LinearGeneral": (((5, 8), (2, 3)), {"axis": (1, 2)}, X),
    "Conv": ((8, 4, (3,)), {}, X),
    "Embed": ((13, 4), {}, TOKENS),
    "LayerNorm": ((8,), {}, X),
    "RMSNorm": ((8,), {}, X),
    "BatchNorm": ((8,), {}, X),
    "MultiHeadAttention": ((2, 8), {"decode": False}, X),
}


@nnx.jit
def call(layer, x):
    return layer(x), nnx.state(layer, nnx.BatchStat)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_takes_flaxs_parameters_plain_or_scaled(name):
    args, options, x = LAYERS[name]
    stock = getattr(nnx, name)(*args, **options, rngs=nnx.Rngs(0))
    params = scaled(nnx.state(stock, nnx.Param))
    nnx.update(stock, values(params))
    want = call(stock, values(scaled(x)))
    for policy, tolerance in ((None, 1e-6), ("fp16", 3e-3)):
        ours = getattr(st.nnx, name)(*args, **options, policy=policy, rngs=nnx.Rngs(0))
        nnx.update(ours, params)
        assert worst_error(call(ours, scaled(x)), want) < tolerance


def test_a_layers_own_policy_holds_inside_and_outside_autoscale():
    graphdef, params = nnx.split(st.nnx.Linear(8, 4, policy="bf16", rngs=nnx.Rngs(0)))

    def fn(params):
        return nnx.merge(graphdef, params)(X).sum()

    one_matmul = [("bfloat16", "bfloat16")] * 2  # the CPU's form, and the accelerators'
    assert operand_types(fn, params) == one_matmul
    assert operand_types(st.value_and_grad(fn), params) == one_matmul * 2


class Stock(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.hidden, self.head = nnx.Linear(8, 32, use_bias=False, rngs=rngs), nnx.Linear(32, 3, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(32, momentum=0.5, rngs=rngs), nnx.Dropout(0.25, rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(jnp.tanh(self.norm(self.hidden(x)))))


def loss_of(model):
    return jnp.mean((model(X) - Y) ** 2)


def flax_step(model, optimizer):
    loss, grads = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, grads)
    return loss


def explicit_step(model, optimizer):
    loss, grads = st.value_and_grad(loss_of, policy=optimizer.policy)(model)
    optimizer.update(model, grads)
    return loss


def train(step, make_optimizer):
    model, traces = Stock(), []
    optimizer = make_optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
    compiled = nnx.jit(lambda *objects: traces.append(None) or step(*objects))
    losses = [float(compiled(model, optimizer)) for _ in range(8)]
    assert (len(traces), optimizer.step[...]) == (1, 8)
    return model, losses


@pytest.fixture(scope="module")
def float32_run():
    return train(flax_step, nnx.Optimizer)


@pytest.mark.parametrize("step", [explicit_step, st.autoscale(flax_step)])
@pytest.mark.parametrize(("policy", "tolerance"), [("fp16", 3e-3), ("fp8", 0.1)])
def test_the_optimizer_trains_a_stock_model_with_statistics_and_dropout(step, policy, tolerance, float32_run):
    model, losses = train(step, lambda *args, **options: st.nnx.Optimizer(*args, **options, policy=policy))
    reference, want = float32_run
    np.testing.assert_allclose(losses, want, rtol=tolerance)
    assert (abs(losses[0] / want[0] - 1) > 1e-3) == (policy == "fp8")
    assert model.hidden.kernel.get_value().data.dtype == jnp.float16
    assert model.dropout.rngs.count[...] == 8
    assert worst_error(model.norm.var[...], reference.norm.var[...]) < tolerance

    nnx.update(model, st.asarray(nnx.state(model)))
    assert worst_error(model.hidden.kernel[...], reference.hidden.kernel[...]) < tolerance


def test_a_model_can_itself_be_transformed():
    model, reference = Stock(), Stock()
    assert 0 < worst_error(nnx.jit(lambda model: st.autoscale(model, "fp16")(X))(model), call(reference, X)[0]) < 3e-3
    assert model.dropout.rngs.count[...] == 1


class State(st.nnx.TrainState):
    rest: nnx.State


@pytest.mark.parametrize("is_explicit", [True, False])
def test_the_train_state_trains_a_stock_model(is_explicit, float32_run):
    graphdef, params, rest = nnx.split(Stock(), nnx.Param, ...)
    state = fresh = State.create(graphdef, params=params, tx=optax.adam(1e-2), policy="fp16", rest=rest)

    def step(state):
        def loss(params, rest):
            model = nnx.merge(state.graphdef, params, rest, copy=True)
            return loss_of(model), nnx.state(model, nnx.Not(nnx.Param))

        value_and_grad = st.value_and_grad if is_explicit else jax.value_and_grad
        (value, rest), grads = value_and_grad(loss, has_aux=True)(state.params, state.rest)
        return state.apply_gradients(grads=grads, rest=rest), value

    compiled = jax.jit(step if is_explicit else st.autoscale(step)).lower(state).compile()
    for want in float32_run[1]:
        state, loss = compiled(state)
        assert loss == pytest.approx(want, rel=3e-3)
    restored = serialization.from_bytes(fresh, serialization.to_bytes(state))
    assert compiled(restored)[1] == compiled(state)[1]  # so the dropout stream has come back too


def test_the_train_state_serializes_bit_for_bit_and_applies():
    layer = nnx.Linear(8, 3, rngs=nnx.Rngs(0))
    graphdef, params = nnx.split(layer)
    fresh = st.nnx.TrainState.create(graphdef, params=params, tx=optax.adam(1e-4), policy="fp8")
    state = jax.jit(lambda state: state.apply_gradients(params))(fresh)
    assert_same_bits(serialization.from_bytes(fresh, serialization.to_bytes(state)), state)
    with pytest.raises(ValueError, match="the same model and optimizer"):
        serialization.from_bytes(fresh.replace(opt_state=None), serialization.to_bytes(state))
    output = jax.jit(st.autoscale(lambda state: state.apply("params")(X)[0]))(state)
    assert 3e-3 < worst_error(output, layer(X)) < 0.1


@pytest.mark.parametrize("transform", [lambda step: step, st.autoscale])
def test_weights_that_are_set_in_float32_are_narrow_after_the_next_step(transform):
    model, weights = nnx.Linear(8, 3, rngs=nnx.Rngs(0)), {"kernel": normal(2, 8, 3), "bias": normal(3, 3)}
    optimizer = st.nnx.Optimizer(model, optax.sgd(1e-4), policy="fp8", frozen="bias")
    structure = jax.tree.structure(nnx.state(model))
    nnx.update(model, jax.tree.map(jnp.asarray, weights))
    nnx.jit(transform(explicit_step))(model, optimizer)
    assert jax.tree.structure(nnx.state(model)) == structure
    assert worst_error(nnx.to_pure_dict(nnx.state(model)), weights) < 2e-3


def test_a_narrow_variable_can_be_assigned_to():
    model, want = nnx.Linear(8, 3, rngs=nnx.Rngs(0)), normal(2, 8, 3) * 1e6
    st.nnx.Optimizer(model, optax.sgd(1e-4), policy="fp8")
    before = model.kernel.get_value()
    model.kernel[...] = want
    model.kernel[0] = want[0] = 0
    assert jax.tree.structure(model.kernel.get_value()) == jax.tree.structure(before)
    assert worst_error(model.kernel[...], want) < 1e-3 and np.abs(before).max() < 10


def test_a_split_state_comes_back_as_it_was_held_and_other_results_are_plain():
    def create():
        model = Stock()
        return model, st.nnx.Optimizer(model, optax.adam(1e-2), policy="fp8")

    graphdef, state = nnx.split(nnx.eval_shape(create))

    def step(state):
        objects = nnx.merge(graphdef, state)
        flax_step(*objects)
        return nnx.state(objects), objects[0](X)

    new, outputs = jax.eval_shape(st.autoscale(step), state)
    assert jax.tree.structure(new) == jax.tree.structure(state)
    assert isinstance(outputs, jax.ShapeDtypeStruct)
