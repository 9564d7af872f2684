"""A transform that is given no policy finds it."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import scaled_training as st
from support import has_fp8_products, normal, operand_types

X, PARAMS = normal(0, 4, 8), {"found": normal(1, 8, 8)}


def loss(params):
    return jnp.sum(jnp.tanh(X @ params["found"]))


def create(policy, params=PARAMS, tx=None):
    tx = tx or optax.sgd(0.1)
    return jax.eval_shape(
        lambda params: st.TrainState.create(apply_fn=None, params=params, tx=tx, policy=policy), params
    )


class Trainer(nnx.Module):
    def __init__(self, make_optimizer):
        self.model = nnx.Linear(8, 8, use_bias=False, rngs=nnx.Rngs(0))
        self.optimizer = make_optimizer(self.model)

    def evaluate(self):
        return self.model(X).sum()

    def step(self):
        self.optimizer.update(self.model, nnx.grad(lambda model: model(X).sum())(self.model))


def ours(model):
    return st.nnx.Optimizer(model, optax.sgd(0.1), policy="fp8")


def stock(tx):
    return lambda model: nnx.Optimizer(model, st.optim.dynamic_rescale(tx, "fp8"), wrt=nnx.Param)


@pytest.mark.parametrize("transform", [st.autoscale, st.grad, st.value_and_grad])
def test_stored_parameters_carry_it(transform):
    params = create("fp8").params
    assert has_fp8_products(transform(loss), params)
    assert set(operand_types(transform(loss, policy="bf16"), params)) == {("bfloat16", "bfloat16")}


def test_stored_parameters_that_are_closed_over_carry_it():
    params = st.TrainState.create(apply_fn=None, params=PARAMS, tx=optax.sgd(0.1), policy="fp8").params
    assert has_fp8_products(st.autoscale(lambda x: x @ params["found"]), X)
    assert has_fp8_products(st.grad(lambda x: jax.jit(lambda p: x @ st.asarray(p)["found"])(params).sum()), X)


@pytest.mark.parametrize("transform", [st.autoscale, st.grad, st.plan, st.report])
def test_a_matmul_with_no_policy_to_find_is_an_error(transform):
    with pytest.raises(ValueError, match=r"matmul at .*test_discovery.py.*Pass policy="):
        transform(loss)(PARAMS)


def test_a_scope_a_scaled_argument_or_no_matmul_needs_no_policy():
    assert has_fp8_products(st.autoscale(st.policy_scope("fp8")(loss)), PARAMS)
    assert operand_types(st.autoscale(loss), st.as_scaled_array(PARAMS)) == [("float16", "float16")]
    assert st.autoscale(jnp.sum)(X) == pytest.approx(X.sum())


def test_an_optimizers_state_carries_it():
    tx = optax.chain(optax.clip(1), st.optim.dynamic_rescale(optax.sgd(0.1), "fp8"))
    state = jax.eval_shape(lambda: TrainState.create(apply_fn=None, params=PARAMS, tx=tx))
    assert has_fp8_products(st.autoscale(lambda state: loss(state.params)), state)
    assert has_fp8_products(st.grad(lambda params, _: loss(params)), PARAMS, {"nested": state.opt_state})


@pytest.mark.parametrize(
    ("make_optimizer", "method"),
    [(ours, Trainer.evaluate), (stock(optax.adam(0.1)), Trainer.evaluate), (stock(optax.sgd(0.1)), Trainer.step)],
)
def test_it_is_found_in_nested_and_split_nnx_objects(make_optimizer, method):
    graphdef, state = nnx.split(nnx.eval_shape(lambda: Trainer(make_optimizer)))

    def on_state(state):
        trainer = nnx.merge(graphdef, state)
        return method(trainer), nnx.state(trainer)

    assert has_fp8_products(st.autoscale(on_state), state)
    assert has_fp8_products(lambda state: st.autoscale(Trainer.evaluate)(nnx.merge(graphdef, state)), state)


def test_a_new_state_takes_it_from_its_parameters_or_from_inside_its_optimizer():
    fp8 = st.Policy.of("fp8")
    assert create(None, create("fp8").params).policy == fp8
    assert create(None, tx=optax.chain(optax.clip(1), st.optim.dynamic_rescale(optax.sgd(0.1), "fp8"))).policy == fp8
    assert create(None).policy == st.Policy.of("fp16")


def test_arguments_that_disagree_are_refused_unless_a_policy_is_named():
    def both(params, _):
        return loss(params)

    params = create("fp8").params
    for other in (create("bf16"), create("bf16").params, create("bf16").opt_state):
        with pytest.raises(ValueError, match=r"different policies.*fp8.*bf16.*policy="):
            jax.eval_shape(st.grad(both), params, other)
        assert has_fp8_products(st.grad(both, policy="fp8"), params, other)


def test_a_report_follows_an_optimizer_that_the_function_steps():
    tx = st.optim.dynamic_rescale(optax.sgd(0.1), "fp8")

    def step(params):
        return tx.update(jax.grad(loss)(params), tx.init(params), params)[0]

    report = st.report(step, search=False)(PARAMS)
    assert report.policy == st.Policy.of("fp8") and report.error > 0.01
