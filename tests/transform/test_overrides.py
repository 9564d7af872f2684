import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import scaled_training as st
from support import MLP, classification, normal, operand_types, scaled

X = normal(0, 6, 8)
NARROW, WIDE = ("float16", "float16"), ("float32", "float32")


class NnxMLP(nnx.Module):
    def __init__(self, rngs):
        self.hidden, self.head = nnx.Linear(8, 32, rngs=rngs), nnx.Linear(32, 4, rngs=rngs)

    def __call__(self, x):
        return self.head(jnp.tanh(self.hidden(x)))


def nnx_problem():
    graphdef, params = nnx.split(NnxMLP(nnx.Rngs(0)))
    return params, lambda params, x: jnp.sum(nnx.merge(graphdef, params)(x) ** 2)


@pytest.mark.parametrize("problem", [lambda: classification(MLP(), X), nnx_problem])
@pytest.mark.parametrize("pattern", ["head", "he*d", "head/kernel"])
def test_an_override_reaches_a_layers_three_matmuls(problem, pattern):
    params, loss = problem()
    gradient = st.grad(loss, policy=st.Policy.of("fp16").override({pattern: "fp32"}))
    for given in (params, scaled(params)):
        assert operand_types(gradient, given, X) == [NARROW, WIDE, WIDE, WIDE, NARROW]


class Attending(nnx.Module):
    def __init__(self, rngs):
        self.attn = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
        self.head = nnx.Linear(8, 4, rngs=rngs)

    def __call__(self, x):
        kernel = self.head.kernel[...]
        return (x + self.attn(x)) @ (kernel / jnp.linalg.norm(kernel, axis=0))


@pytest.mark.parametrize(("pattern", "wide"), [("attn", 15), ("head", 3)])
def test_an_nnx_override_reaches_attentions_products_and_a_normalized_kernel(pattern, wide):
    graphdef, params = nnx.split(Attending(nnx.Rngs(0)))
    policy = st.Policy.of("fp16").override({pattern: "fp32"})
    types = operand_types(st.grad(lambda p, x: nnx.merge(graphdef, p)(x).sum() ** 2, policy=policy), scaled(params), X)
    assert (types.count(WIDE), len(types)) == (wide, 18)


def test_an_override_sets_how_parameters_and_moments_are_stored():
    policy = st.Policy.of("fp8").override({"head": "fp16", "bias": "fp32"})
    params, _ = classification(MLP(), X)
    state = jax.eval_shape(lambda: st.TrainState.create(apply_fn=None, params=params, tx=optax.adam(1), policy=policy))
    mu = state.opt_state.inner_state[0].mu
    assert [str(x.format) for x in (mu["hidden"]["kernel"], mu["head"]["kernel"])] == ["e4m3/32", "float16"]
    assert state.params["head"]["bias"].data.dtype == mu["hidden"]["bias"].data.dtype == jnp.float32


def test_an_override_that_matches_nothing_is_an_error():
    policy = st.Policy.of("fp8").override({"haed": "fp16"})
    params, loss = classification(MLP(), X)
    with pytest.raises(ValueError, match=r"'haed' matches no .*head"):
        st.grad(loss, policy=policy)(params, X)
    with pytest.raises(ValueError, match=r"'haed' matches no .*head"):
        st.TrainState.create(apply_fn=None, params=params, tx=optax.sgd(1), policy=policy)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: st.autoscale(policy="fp9"), "Unknown policy 'fp9'. Use one of fp32, bf16"),
        (lambda: st.autoscale("fp8"), "policy="),
        (lambda: st.Policy(activations="e4m3"), "Activations can't be e4m3"),
        (lambda: st.Policy(operands="e4m3"), "can't multiply e4m3 by float16"),
        (lambda: st.Policy().override({"": "fp32"}), "must be a path"),
    ],
)
def test_a_bad_policy_is_explained(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


W = normal(1, 8, 8)
WIDE_HEAD = st.Policy.of("fp16").override({"head": "fp32"})


@pytest.mark.parametrize(
    ("fn", "args"),
    [
        (lambda x, p: x @ p["head"], (X, {"head": W})),
        (lambda x, p: x @ p["head"], (scaled(X), {"head": W})),
        (lambda batch, p: batch["x"] @ p["head"].T[:, :4], ({"x": X}, {"head": W})),
        (lambda p, q: (X * p["gain"]) @ q["head"], (scaled({"gain": W[0]}), {"head": W})),
        (lambda x, p: x @ jnp.concatenate([p["other"], p["head"] * (W > 0)], 1), (X, {"head": W, "other": W})),
        (lambda x, p: jax.lax.scan(lambda x, w: (x @ w, None), x, p["head"])[0], (X, {"head": W[None]})),
    ],
)
def test_an_override_finds_a_named_leaf_in_any_argument(fn, args):
    assert operand_types(st.autoscale(fn, policy=WIDE_HEAD), *args) == [WIDE]


SIBLINGS = {
    "summed": lambda x, ws: jnp.tanh(x @ ws[0] + x @ ws[1]).sum(),
    "in a loop": lambda x, ws: jnp.tanh(sum(x @ w for w in ws)).sum(),
    "multiplied": lambda x, ws: jnp.prod(jnp.stack([x @ w for w in ws]), 0).sum(),
    "checkpointed": jax.checkpoint(lambda x, ws: jnp.tanh(sum(jnp.tanh(x) @ w for w in ws)).sum()),
}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("name", SIBLINGS)
@pytest.mark.parametrize(("pattern", "gradient"), [("trained", WIDE), ("frozen", NARROW)])
def test_a_frozen_sibling_does_not_take_an_override(pattern, gradient, name, order):
    def loss(trained, frozen):
        return SIBLINGS[name](X, [trained["trained"], frozen["frozen"]][::order])

    def stopped(params):
        return loss(params, jax.lax.stop_gradient(params))

    policy, params = st.Policy.of("fp16").override({pattern: "fp32"}), scaled({"trained": W, "frozen": W})
    apart = {"trained": params["trained"]}, {"frozen": params["frozen"]}
    assert operand_types(st.grad(loss, policy=policy), *apart)[-1] == gradient
    assert operand_types(st.autoscale(jax.grad(loss), policy=policy), *apart)[-1] == gradient
    assert operand_types(st.grad(stopped, policy=policy), params)[-1] == gradient


def recurrent(p, x):
    return jax.lax.scan(lambda h, _: (jnp.tanh(h @ p["head"]),) * 2, x, length=2)[1]


READERS = {
    "in a true branch": lambda p, x: jax.lax.cond(x[0, 0] < 9, lambda: jnp.tanh(x) @ p["head"], lambda: x),
    "out of a branch": lambda p, x: x @ jax.lax.cond(x[0, 0] < 9, lambda: p["head"], lambda: p["other"]),
    "in a checkpointed loop": jax.checkpoint(recurrent),
    "gathered and doubled": lambda p, x: x @ (2 * p["head"][jnp.arange(8)[::-1]]),
    "modulated": lambda p, x: x @ (p["head"] * jnp.mean(x @ p["head"], 0)[:, None]),
    "under a gradient penalty": lambda p, x: jax.grad(lambda x: recurrent(p, x).sum())(x),
}


@pytest.mark.parametrize("name", READERS)
def test_an_override_reaches_every_product_of_its_parameter(name):
    gradient = jax.grad(lambda p, x: jnp.mean(READERS[name](p, x) ** 2))
    assert set(operand_types(st.autoscale(gradient, policy=WIDE_HEAD), {"head": W, "other": W}, X)) == {WIDE}
