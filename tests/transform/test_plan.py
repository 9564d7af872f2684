"""The plan: what a product feeds decides its formats, and the backward pass keeps little."""

import ast
import graphlib
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax

import scaled_training as st
from scaled_training.transform.plan import rewriting, saving
from support import (
    COMPUTE_PRESETS,
    E4M3,
    TOKENS,
    Transformer,
    assert_same_bits,
    classification,
    equations,
    l2_error,
    normal,
    run,
    scaled,
    values,
    worst_error,
)

X, W = normal(0, 32, 16), normal(1, 16, 16)
EIGHT_BITS = ["fp8", "mxfp8"]


def operands(fn, *args, policy="fp8"):
    """For each product, in order, the formats of its operands."""
    return [" ".join(sorted({row["lhs"], row["rhs"]})) for row in st.plan(fn, policy)(*args).products]


def convolve(x, w, **options):
    numbers = ("NCH", "IOH", "NCH")
    return lax.conv_general_dilated(x[..., None], w[..., None], (1,), "VALID", dimension_numbers=numbers, **options)[
        ..., 0
    ]


@pytest.mark.parametrize("policy", ["fp16", "bf16"])
@pytest.mark.parametrize("product", [jnp.matmul, convolve])
@pytest.mark.parametrize("then", [jnp.square, lambda y: y * y * y, lambda y: (y + y).T.T * y])
def test_a_result_far_below_its_operands_survives(then, product, policy):
    def fn(x, w):
        return then(product(x, w)) @ jnp.ones((8, 1))

    x, w = np.float32([[1e4, 1e-3]] * 8), np.float32([[0] * 8, [1] * 8])
    np.testing.assert_allclose(run(fn, x, w, policy=policy), fn(x, w), rtol=3e-3 if policy == "fp16" else 2e-2)


REQUESTS = {
    "highest": lambda x, w: jnp.dot(x, w, precision="highest"),
    "high": lambda x, w: jnp.dot(x, w, precision="high"),
    "one side": lambda x, w: jnp.einsum("ij,jk", x, w, precision=("default", "highest")),
    "algorithm": lambda x, w: jnp.dot(x, w, precision="F32_F32_F32"),
    "context": jax.default_matmul_precision("highest")(lambda x, w: x @ w),
    "convolution": lambda x, w: convolve(x, w, precision="highest"),
}


@pytest.mark.parametrize("policy", ["fp16", "fp8"])
@pytest.mark.parametrize("name", REQUESTS)
def test_a_request_for_precision_gets_float32(name, policy):
    def fn(x, w):
        return REQUESTS[name](x, w), jax.grad(lambda x, w: jnp.tanh(REQUESTS[name](x, w)).sum(), (0, 1))(x, w)

    assert worst_error(jax.jit(st.autoscale(fn, policy=policy))(X, W), jax.jit(fn)(X, W)) < 1e-5


def test_the_process_wide_precision_is_no_request_but_holds_for_float32():
    with jax.default_matmul_precision("highest"):
        assert operands(jnp.matmul, X, W) == ["e4m3"]
        assert operands(REQUESTS["highest"], X, W) == ["float32"]
        assert "HIGHEST" in jax.jit(st.autoscale(jnp.matmul, policy="fp32")).lower(X, W).as_text()


ANGLES = {
    "sine": lambda c, b: jnp.sin(2 * np.pi * c @ b),
    "joined": lambda c, b: jnp.cos(jnp.concatenate([c @ b, c @ b + 1], -1) * 6),
    "complex": lambda c, b: jnp.exp(2j * np.pi * (c @ b)).real,
    "two maps": lambda c, b: jnp.sin(2 * np.pi * (c @ W[:2, :2]) @ b),
    "a map of multiples": lambda c, b: jnp.sin(jnp.concatenate([-(c @ b), (c @ b) * W[0]]) @ W / 4),
    "out of a loop": lambda c, b: jnp.sin(lax.map(lambda row: 6 * row @ b, c)),
    "into a branch": lambda c, b: lax.cond(c[0, 0] > -1, jnp.sin, jnp.cos, 6 * c @ b),
}


@pytest.mark.parametrize("policy", ["fp16", "fp8"])
@pytest.mark.parametrize("name", ANGLES)
def test_an_angle_is_float32(name, policy):
    c, b = np.random.default_rng(0).uniform(size=(32, 2)).astype(np.float32), 10 * normal(1, 2, 16)
    got = jax.jit(st.autoscale(ANGLES[name], policy=policy))(c, b)
    np.testing.assert_allclose(got, jax.jit(ANGLES[name])(c, b), atol=2e-4)


def test_the_layer_before_an_angle_or_a_softmax_follows_the_policy():
    assert operands(lambda x, w: jnp.sin(jax.nn.relu(x @ w) @ w), X, W) == ["e4m3", "float32"]
    assert operands(lambda x, w: jax.nn.softmax(jax.nn.relu(x @ w) @ w), X, W) == ["e4m3", "bfloat16"]


@pytest.mark.parametrize(
    "activation", [nn.gelu, lambda x: nn.gelu(x, False), nn.silu, nn.elu, nn.softplus, jax.nn.mish]
)
def test_an_activation_with_an_exponential_is_no_softmax(activation):
    loss = jax.grad(lambda w: jnp.sum(activation(X @ w) @ w))
    assert operands(loss, W) == ["e4m3", "bfloat16", "bfloat16", "e4m3 e5m2"]


ROUTERS = {
    "top_k": lambda scores: lax.top_k(jax.nn.softmax(scores), 2)[1],
    "sigmoid": lambda scores: lax.top_k(jax.nn.sigmoid(scores) + 0.01 * W[0], 2)[1],
    "argmax": lambda scores: jnp.argmax(scores, -1, keepdims=True),
    "argsort": lambda scores: jnp.argsort(-scores)[:, :2],
}


@pytest.mark.parametrize("policy", EIGHT_BITS)
@pytest.mark.parametrize("name", ROUTERS)
def test_a_router_chooses_as_in_16_bits(name, policy):
    def changed(experts):
        return np.mean(np.any(np.sort(experts) != np.sort(ROUTERS[name](x @ w)), -1))

    x, w = normal(0, 4096, 64), normal(1, 64, 16) / 8
    in_float16 = changed(ROUTERS[name](np.float32(np.float16(x)) @ np.float32(np.float16(w))))
    assert changed(jax.jit(st.autoscale(lambda x, w: ROUTERS[name](x @ w), policy=policy))(x, w)) <= in_float16 + 5e-4


HEADS = {
    "checkpoint": jax.checkpoint(jnp.matmul),
    "checkpoint with a layer": jax.checkpoint(lambda h, w: (h * 1.0) @ w),
    "scan": lambda h, w: lax.map(lambda rows: rows @ w, h.reshape(1, *h.shape))[0],
    "scan and checkpoint": lambda h, w: lax.map(jax.checkpoint(lambda rows: rows @ w), h.reshape(1, *h.shape))[0],
    "cond": lambda h, w: lax.cond(h[0, 0] < 99, jnp.matmul, lambda h, w: 2 * (h @ w), h, w),
}


@pytest.mark.parametrize("policy", EIGHT_BITS)
@pytest.mark.parametrize("name", HEADS)
def test_a_head_is_a_head_wherever_its_softmax_is(name, policy):
    def gradient(head):
        return jax.grad(lambda h, w: -jax.nn.log_softmax(head(h, w))[:, 0].mean(), (0, 1))

    assert set(operands(gradient(HEADS[name]), X, W / 4, policy=policy)) == {"bfloat16"}
    got, want = (jax.jit(st.autoscale(gradient(head), policy=policy))(X, W / 4) for head in (HEADS[name], jnp.matmul))
    assert worst_error(got, want) < 1e-2
    assert worst_error(got, gradient(jnp.matmul)(X, W / 4)) < 2e-2


def test_a_scope_or_an_override_wins_but_a_nested_transform_does_not():
    def scores(p):
        return jax.nn.softmax(X @ p["head"])

    def scoped(p):
        return jax.nn.softmax(st.policy_scope("fp8")(jnp.matmul)(X, p["head"]))

    assert operands(scores, {"head": W}, policy=st.Policy.of("fp16").override({"head": "fp8"})) == ["e4m3"]
    assert operands(scoped, {"head": W}) == ["e4m3"]
    assert operands(st.autoscale(scores, policy="fp8"), {"head": W}, policy="fp32") == ["bfloat16"]


def transformer_plan(policy):
    params, loss = classification(Transformer(), TOKENS)
    return st.plan(jax.grad(loss), policy)(scaled(params), TOKENS)


@pytest.mark.parametrize(
    ("policy", "size"), [("fp32", 39040), ("fp16", 22656), ("bf16", 20800), ("fp8", 32064), ("mxfp8", 20800)]
)
def test_the_bytes_that_a_small_transformer_keeps(policy, size):
    params, loss = classification(Transformer(), TOKENS)
    plan = transformer_plan(policy)
    # JAX's releases differ in how many statistics of each token or head a derivative reads.
    assert sum(row["bytes"] for row in plan.kept if np.prod(row["shape"]) > 2 * TOKENS.size) == size
    assert plan.kept_bytes < size + 2500
    (barrier,) = (
        e
        for e in jax.make_jaxpr(st.grad(loss, policy=policy))(scaled(params), TOKENS).eqns
        if e.primitive.name == "scaled_training_barrier" and len(e.invars) > 1
    )
    assert sum(x.aval.size * x.aval.dtype.itemsize for x in barrier.invars if x.aval.size > 2 * TOKENS.size) == size
    residuals = jax.tree.leaves(jax.eval_shape(lambda params: jax.vjp(loss, params, TOKENS)[1], params))
    assert size < (0.6 if policy == "fp32" else 0.3) * sum(x.size * x.dtype.itemsize for x in residuals)


@pytest.mark.parametrize("policy", ["fp32", "bf16", "fp8"])
def test_recomputing_changes_no_value(policy, monkeypatch):
    params, loss = classification(Transformer(), TOKENS)

    def gradient():
        return jax.jit(st.grad(loss, policy=policy))(scaled(params), TOKENS)

    size = transformer_plan(policy).kept_bytes
    monkeypatch.setattr(rewriting.Rewriter, "_allow_copy", lambda *_: None)  # a 16-bit copy does change values
    recomputed = gradient()
    monkeypatch.setattr(saving, "find_recomputable", lambda *_: set())
    assert transformer_plan(policy).kept_bytes > 2 * size
    assert l2_error(recomputed, gradient()) < (1e-6 if policy == "fp32" else 1e-3)


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        x += nn.MultiHeadDotProductAttention(2, use_bias=False)(nn.LayerNorm()(x), mask=nn.make_causal_mask(TOKENS))
        return x + nn.Dense(32)(nn.gelu(nn.Dense(64)(nn.LayerNorm()(x)))), None


class Scanned(nn.Module):
    remat: bool

    @nn.compact
    def __call__(self, ids):
        layer = nn.remat(Layer) if self.remat else Layer
        stack = nn.scan(layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)
        return nn.Dense(13)(stack()(nn.Embed(13, 32)(ids), None)[0])


@pytest.mark.parametrize(("policy", "tolerance"), [("fp16", 3e-3), ("bf16", 0.03), ("fp8", 0.25)])
@pytest.mark.parametrize("remat", [False, True])
def test_a_scan_saves_16_bits_but_a_checkpoint_its_input_as_it_is(remat, policy, tolerance):
    params, loss = classification(Scanned(remat), TOKENS)
    gradient = st.grad(loss, policy=policy)
    forward, _ = equations(jax.make_jaxpr(gradient)(scaled(params), TOKENS).jaxpr, "scan")
    saved = [x.aval for x in forward.outvars[1:] if x.aval.size > 3 * 2 * TOKENS.size]  # more than a row's statistics
    assert {aval.dtype.itemsize for aval in saved} <= ({4} if remat else {1, 2})
    assert [aval.shape for aval in saved] == [(3, 4, 8, 32)] if remat else len(saved) <= 10
    got = jax.jit(gradient)(scaled(params), TOKENS)
    assert tolerance / 20 < l2_error(got, jax.jit(jax.grad(loss))(params, TOKENS)) < tolerance


def test_a_small_step_of_an_unrolled_solver_is_not_rounded_away():
    def solve(w, x):
        for _ in range(50):
            x = x + 1e-3 * jnp.tanh(x @ w["w"])
        return jnp.sum((x - X) ** 2)

    np.testing.assert_allclose(jax.jit(st.autoscale(solve, policy="bf16"))({"w": W}, X), solve({"w": W}, X), rtol=0.01)


@pytest.mark.parametrize("policy", [name for name in COMPUTE_PRESETS if not st.Policy.of(name).stochastic_gradients])
def test_no_result_depends_on_a_tensors_size(policy):
    gradient = jax.jit(st.grad(lambda w, x: jnp.sum(jnp.tanh(x @ w)), policy=policy))
    x, w = normal(0, 4, 32), normal(1, 32, 32) / 8
    large = np.asarray(gradient(np.tile(w, (1, 128)), x))[:, :32]
    np.testing.assert_allclose(large, gradient(w, x), rtol=1e-4, atol=1e-6)


def test_a_plan_is_made_from_shapes_alone():
    params, loss = classification(Transformer(), TOKENS)

    def step(state, tokens):
        return state.apply_gradients(grads=st.grad(loss, policy=state.policy)(state.params, tokens))

    state = jax.eval_shape(lambda: st.TrainState.create(apply_fn=None, params=params, tx=optax.adam(1), policy="fp8"))
    plan = st.plan(step)(state, jax.ShapeDtypeStruct(TOKENS.shape, TOKENS.dtype))
    assert plan.state_bytes == sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))
    assert plan.products == transformer_plan("fp8").products
    assert {output["format"] for output in plan.outputs} == {"int32", "float32", "float16", "e4m3/32", "e5m2/32"}
    lines = [" ".join(line.split()) for line in str(plan).splitlines()]
    work = f"{2 * TOKENS.size * 32 * 64:,}"
    assert f"Dense_0 forward e4m3 x e4m3 bounded, measured bfloat16 policy 1 {work}" in lines
    assert "Dense_2 forward bfloat16 x bfloat16 none bfloat16 feeds a softmax 1 26,624" in lines
    assert f"{plan.kept_bytes:,} bytes" in str(plan)


def test_planning_leaves_an_nnx_model_as_it_was():
    model = nnx.Sequential(nnx.Linear(16, 4, rngs=nnx.Rngs(0)), nnx.BatchNorm(4, rngs=nnx.Rngs(0)))
    before = values(nnx.state(model))
    assert operands(model, X) == operands(lambda model: model(X), model) == ["e4m3"]
    assert_same_bits(values(nnx.state(model)), before)


def test_fp8_operands_are_kept_or_made_as_8_bit_data():
    jaxpr = jax.make_jaxpr(st.grad(lambda w: jnp.sum(jnp.tanh(X @ w)), policy="fp8"))(W).jaxpr
    assert (X.shape, E4M3) in [(x.aval.shape, x.aval.dtype) for e in jaxpr.eqns for x in e.outvars]


def test_each_pass_imports_only_earlier_ones():
    root = Path(st.__file__).parent / "transform"

    def imported(file):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = file.parents[node.level - 1].joinpath(*(node.module or "").split("."))
                for target in (base / alias.name for alias in node.names):
                    choices = (target.with_suffix(".py"), base.with_suffix(".py"), base / "__init__.py")
                    yield next(choice for choice in choices if choice.exists())

    graph = {file: {other for other in imported(file) if root in other.parents} for file in root.rglob("*.py")}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)  # raises on a cycle
    order = {name: index for index, name in enumerate(["trace.py", "label", "plan", "emit"])}
    for file, others in graph.items():
        own, *used = (order.get(path.relative_to(root).parts[0]) for path in (file, *others))
        assert own is None or all(each is None or each <= own for each in used), file
