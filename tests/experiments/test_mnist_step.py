"""The default config's own step, on the bundled digits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import scaled_training as st
from scaled_training.experiments import load_config
from scaled_training.experiments.tasks.image.models import MLP
from scaled_training.experiments.tasks.image.task import ImageTask
from scaled_training.experiments.training.devices import Devices
from scaled_training.experiments.training.state import create_state
from scaled_training.experiments.training.steps import Steps
from support import equations


def make_steps(**overrides):
    config = load_config("default", **{"batch_size": 8, **overrides})
    return Steps(ImageTask(config), Devices(config, jax.devices()[:1]))


@pytest.fixture(scope="module")
def cnn():
    steps = make_steps()
    return steps, create_state(steps.task, steps.devices)


def test_the_models_have_the_usual_shapes(cnn):
    def kernels(params):
        return [layer["kernel"].shape for layer in params.values()]

    assert kernels(cnn[1].train.params) == [(3, 3, 1, 32), (3, 3, 32, 64), (3136, 256), (256, 10)]
    mlp = jax.eval_shape(MLP(10).init, jax.random.key(0), jnp.zeros((1, 28, 28, 1)))
    assert kernels(mlp["params"]) == [(784, 512), (512, 512), (512, 10)]
    assert cnn[1].bytes_per_param() == pytest.approx(4.002, abs=1e-3)  # The biases are float32.


def test_every_matmul_and_convolution_has_narrow_operands(cnn):
    steps, state = cnn
    jaxpr = jax.make_jaxpr(steps.train_step)(state, steps.train_batch(0))
    products = [e for e in equations(jaxpr.jaxpr) if e.primitive.name in ("dot_general", "conv_general_dilated")]
    # Four layers forward, four kernel gradients, and three input gradients.
    assert len(products) == 11
    assert {operand.aval.dtype for product in products for operand in product.invars} == {jnp.dtype(jnp.float16)}


def test_the_verdict_is_accurate(cnn):
    steps, state = cnn
    report = st.report(jax.value_and_grad(steps.task.loss, has_aux=True), policy=steps.task.policy, search=False)
    assert report(state.train.params, state.variables, steps.task.train_batch(0), steps.keys(0)[0]).is_accurate


def test_no_primitive_lacks_a_rule(cnn):
    steps, state = cnn

    def step(state, batch):
        loss = jax.value_and_grad(steps.loss, has_aux=True)
        _, grads = loss(state.train.params, state.variables, batch, jax.random.key(0))
        return state.train.apply_gradients(grads=grads)

    new = jax.eval_shape(st.autoscale(step, policy="fp16", strict=True), state, steps.task.train_batch(0))
    assert jax.tree.structure(new) == jax.tree.structure(state.train)


def test_the_state_keeps_its_types_and_the_step_compiles_once(cnn):
    steps, state = cnn
    traces = []

    @jax.jit
    def step(state, batch):
        traces.append(None)
        return steps.train_step(state, batch)

    def types(state):
        return jax.tree.structure(state), [jax.typeof(leaf) for leaf in jax.tree.leaves(state)]

    before = types(state)
    for index in range(3):
        state, metrics = step(state, steps.train_batch(index))
        assert types(state) == before
        assert metrics["finite"]
    assert (len(traces), state.train.step) == (1, 3)


def test_an_epoch_sees_each_example_once_and_the_next_in_another_order():
    task = make_steps(batch_size=1000).task
    epochs = [np.concatenate([task.train_batch(4 * epoch + i)["image"] for i in range(4)]) for epoch in range(2)]
    assert not np.array_equal(*epochs)
    for images in epochs:
        assert sorted(map(bytes, images)) == sorted(map(bytes, task.data.train.images))
