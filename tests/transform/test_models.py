"""Stock Flax models, forward and backward."""

import collections
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import scaled_training as st
from scaled_training.experiments.benchmarks.workloads import CNN
from support import (
    TOKENS,
    Transformer,
    classification,
    equations,
    l2_error,
    normal,
    operand_types,
    random_variables,
    scaled,
    values,
    worst_error,
)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return x + nn.Dense(x.shape[-1])(nn.silu(nn.RMSNorm()(x))), None


def scanned(block):
    return nn.scan(block, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)()


def mixture_of_experts(x):
    weights, chosen = jax.lax.top_k(nn.Dense(3)(x), 2)
    experts = jnp.stack([nn.Dense(4)(x) for _ in range(3)], axis=-2)
    return jnp.sum(jnp.take_along_axis(experts, chosen[..., None], axis=-2) * nn.softmax(weights)[..., None], axis=-2)


def attention(x):
    query, key, value = (nn.DenseGeneral((2, 4), use_bias=False)(x) for _ in range(3))
    return jax.nn.dot_product_attention(query, key, value, is_causal=True)


def residual_network(x):
    y = nn.BatchNorm(use_running_average=False)(nn.Conv(8, (3,), use_bias=False)(x))
    return nn.max_pool(nn.elu(x + y), (2,), strides=(2,))


BODIES = {
    "recurrent": lambda x: nn.Bidirectional(nn.RNN(nn.GRUCell(4)), nn.RNN(nn.OptimizedLSTMCell(4)))(x),
    "scanned": lambda x: scanned(Block)(x, None)[0],
    "scanned and rematerialized": lambda x: scanned(nn.remat(Block))(x, None)[0],
    "experts": mixture_of_experts,
    "attention": attention,
    "batch norm": residual_network,
    "upsampling": lambda x: nn.GroupNorm(2)(nn.ConvTranspose(4, (3,), strides=(2,))(x)),
    "dropout": lambda x: nn.Dense(4)(nn.Dropout(0.3, deterministic=False)(x, rng=jax.random.key(1))),
}


class Wrapper(nn.Module):
    body: str

    @nn.compact
    def __call__(self, x):
        return BODIES[self.body](x)


@pytest.mark.parametrize("name", BODIES)
def test_a_model_matches_float32_with_narrow_matmuls_and_no_missing_rule(name):
    model, x = Wrapper(name), normal(0, 3, 6, 8)
    variables = random_variables(model, x)

    @jax.value_and_grad
    def fn(params, x):
        y, _ = model.apply({**variables, "params": params}, x, mutable=["batch_stats"])
        return jnp.mean((y - normal(1, *y.shape)) ** 2)

    args = scaled((variables["params"], x))
    want = jax.jit(fn)(*values(args))
    exact, narrow = (jax.jit(st.autoscale(fn, policy=policy, strict=True)) for policy in ("fp32", "fp16"))
    assert worst_error(exact(*args), want) < 2e-5
    assert 1e-5 < worst_error(narrow(*args), want) < 1e-2
    assert set(operand_types(narrow, *args)) == {("float16", "float16")}


@pytest.mark.parametrize(("model", "inputs"), [(CNN(), np.abs(normal(0, 8, 28, 28, 1))), (Transformer(), TOKENS)])
def test_gradients_do_not_depend_on_the_size_of_the_loss(model, inputs):
    params, loss = classification(model, inputs)
    want = jax.jit(jax.grad(loss))(params, inputs)
    gradient = jax.jit(st.grad(lambda params, factor: loss(params, inputs) * factor))
    for factor in (2.0**-30, 1.0, 2.0**30):
        got = jax.tree.map(lambda x, factor=factor: np.asarray(x) / factor, gradient(scaled(params), factor))
        assert 1e-5 < l2_error(got, want) < 0.03


@pytest.mark.parametrize(("policy", "tolerance"), [("bf16", 0.01), ("fp8", 0.15), ("mxfp8", 0.1)])
def test_a_transformer_runs_under_the_other_presets(policy, tolerance):
    params, loss = classification(Transformer(), TOKENS)
    got = jax.jit(st.grad(loss, policy=policy))(params, TOKENS)
    assert tolerance / 10 < l2_error(got, jax.jit(jax.grad(loss))(params, TOKENS)) < tolerance


def test_the_values_saved_for_the_backward_pass_of_a_scan_are_narrow():
    def loss(weights):
        return jax.lax.scan(lambda x, w: (x + (x @ w) * (x @ w.T), None), normal(0, 16, 8), weights)[0].sum()

    forward, _ = equations(jax.make_jaxpr(st.grad(loss))(scaled(normal(1, 3, 8, 8))).jaxpr, "scan")
    assert [var.aval.dtype for var in forward.outvars if var.aval.shape == (3, 16, 8)] == [jnp.float16] * 3


def test_the_transformed_program_grows_linearly_with_depth():
    def size(layers):
        params, loss = classification(Transformer(layers, width=8), TOKENS)
        return len(jax.make_jaxpr(st.grad(loss))(scaled(params), TOKENS).eqns)

    one, two, six = map(size, (1, 2, 6))
    assert six - two == pytest.approx(4 * (two - one), rel=0.1)


def lowered_step(policy, model, inputs):
    params, loss = classification(model, inputs)
    state = jax.eval_shape(lambda: st.TrainState.create(apply_fn=None, params=params, tx=optax.sgd(0.1), policy=policy))

    def step(state):
        return state.apply_gradients(grads=st.grad(loss, policy=state.policy)(state.params, inputs))

    return jax.jit(step).trace(state).lower(lowering_platforms=("cuda",)).as_text()


def test_an_fp8_step_has_fp8_operands_on_cuda_except_around_its_softmaxes():
    text = lowered_step("fp8", Transformer(), TOKENS)
    types = re.findall(r"dot_general .*: \(tensor<[\dx]*(\w+)>, tensor<[\dx]*(\w+)>\) -> tensor<[\dx]*(\w+)>", text)
    assert len(types) == text.count("dot_general ") == 3 * 9
    assert collections.Counter(tuple(sorted(triple)) for triple in types) == {
        ("bf16", "f8E4M3FN", "f8E4M3FN"): 6,
        ("bf16", "f8E4M3FN", "f8E5M2"): 2 * 6,
        ("bf16", "bf16", "bf16"): 3 * 3,  # attention's two products, and the head
    }
    assert "callback" not in text


@pytest.mark.parametrize(("policy", "dtype"), [("fp16", "f16"), ("bf16", "bf16"), ("fp8", "bf16"), ("mxfp8", "bf16")])
def test_a_convolution_has_one_16_bit_type_on_cuda(policy, dtype):
    text = lowered_step(policy, CNN(), np.abs(normal(0, 2, 28, 28, 1)))
    types = re.findall(r"convolution.*: \(tensor<[\dx]*(\w+)>, tensor<[\dx]*(\w+)>\) -> tensor<[\dx]*(\w+)>", text)
    assert types == [(dtype,) * 3] * 5


def test_a_float16_convolution_cannot_overflow():
    def fn(x, w):
        y, pull = jax.vjp(lambda x, w: jax.lax.conv(x, w, (1,), "VALID"), x, w)
        return y, pull(jnp.ones_like(y))

    x, w = np.full((64, 64, 96), 2, np.float32), np.full((8, 64, 32), 4, np.float32)
    assert worst_error(jax.jit(st.autoscale(fn))(*scaled((x, w))), fn(x, w)) < 1e-3


def test_every_8_bit_matmul_of_an_mxfp8_step_is_block_scaled_on_cuda():
    text = lowered_step("mxfp8", Transformer(), TOKENS)
    calls = re.findall(r"block_scaled_dot.*: \((.*)\) ->", text)
    assert calls and text.count("call @_scaled_matmul") == 3 * 6
    assert {tuple(re.findall(r"x(f8\w+)>", call)) for call in calls} == {("f8E4M3FN",) * 2 + ("f8E8M0FNU",) * 2}
