"""`autoscale` with JAX's other transforms, odd arguments and control flow."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

import scaled_training as st
from scaled_training.transform.registry import RULES
from support import assert_same_bits, equations, normal, operand_types, run, scaled, values, worst_error

X, W = values(scaled((normal(0, 4, 4) * 1e-6, normal(1, 4, 4))))
NARROW, WIDE = ("float16", "float16"), ("float32", "float32")


def layer(x, w):
    return jax.nn.relu(x @ w) + x


def test_eager_jit_and_eval_shape_agree():
    fn, args = st.scalify(layer), scaled((X, W))
    eager = fn(*args)
    assert eager.data.dtype == jax.eval_shape(fn, *args).data.dtype == jnp.float16
    assert worst_error(eager, jax.jit(fn)(*args)) == 0
    assert 0 < worst_error(eager, layer(X, W)) < 1e-3


def test_only_results_that_depend_on_scaled_values_are_scaled():
    results = jax.eval_shape(st.autoscale(lambda x, y: (x * y, y + 1, x.sum(), x > 0)), scaled(X), W)
    assert [isinstance(result, st.ScaledArray) for result in results] == [True, False, False, False]


def test_vmap_gives_each_lane_its_own_scale():
    batch = np.stack([X * 1e-20, X * 1e20])
    fn = jax.jit(jax.vmap(st.autoscale(layer), (0, None)))
    for given in (batch, jax.vmap(st.as_scaled_array)(batch)):
        for got, x in zip(np.asarray(fn(given, scaled(W))), batch, strict=True):
            assert worst_error(got, layer(x, W)) < 2e-3


def test_vmap_over_the_rows_of_one_scaled_array():
    fn = jax.vmap(st.autoscale(layer), (st.ScaledArray(0, None), None))
    assert worst_error(jax.jit(fn)(scaled(X), W), layer(X, W)) < 2e-3


def test_per_example_gradients():
    def loss(w, x):
        return jnp.sum(layer(x, w) ** 2)

    got = jax.jit(jax.vmap(st.grad(loss), (None, 0)))(scaled(W), X)
    assert worst_error(got, jax.jit(jax.vmap(jax.grad(loss), (None, 0)))(W, X)) < 3e-3


def test_a_nested_autoscale_and_a_scope_set_the_policy_of_their_part_and_its_gradient():
    for inner in (st.autoscale(jnp.matmul, policy="fp32"), st.policy_scope("fp32")(jnp.matmul)):
        gradient = st.grad(lambda w, inner=inner: jnp.sum(inner(X @ w, w) ** 2))
        assert operand_types(gradient, scaled(W)) == [NARROW, WIDE, WIDE, WIDE, NARROW]
    assert operand_types(st.autoscale(st.autoscale(jnp.matmul), policy="fp32"), X, W) == [WIDE]
    assert operand_types(st.policy_scope("fp8")(jnp.matmul), X, W) == [WIDE]


def test_keyword_static_and_unusual_arguments():
    closed_over = scaled(W)

    def fn(x, mode, *, key, count, flags, empty, phase, nothing=None):
        assert (mode, nothing) == ("train", None)
        noise = jax.random.bernoulli(key, 0.5, x.shape)
        return x @ jnp.asarray(st.asarray(closed_over)) * noise, count + 1, ~flags, empty @ x, x * phase, x[: len(mode)]

    options = {"key": jax.random.key(0), "count": np.int32(3), "flags": X > 0, "phase": np.complex64(1j)}
    got = st.autoscale(fn)(scaled(X), "train", empty=scaled(X[:0]), **options)
    assert worst_error(got, fn(X, "train", empty=X[:0], **options)) < 2e-3
    assert st.autoscale(lambda x: ("text", None, 3))(scaled(X)) == ("text", None, 3)


def test_a_model_that_already_uses_bfloat16():
    @jax.value_and_grad
    def fn(w, x):
        return jnp.sum(layer(x.astype(jnp.bfloat16), w.astype(jnp.bfloat16)).astype(jnp.float32) ** 2)

    assert worst_error(run(fn, W, X), jax.jit(fn)(W, X)) < 2e-2


def test_debug_print_shows_true_values(capsys):
    run(lambda x: jax.debug.print("{}", x * 2), np.float32([3, 5]) * 2**20)
    jax.effects_barrier()
    assert capsys.readouterr().out == f"{np.float32([6, 10]) * 2**20}\n"


def test_has_aux_and_argnums():
    def fn(x, w):
        return jnp.sum(layer(x, w) ** 2), {"hidden": x @ w}

    got = jax.jit(st.value_and_grad(fn, (0, 1), True))(*scaled((X, W)))
    assert not any(isinstance(x, st.ScaledArray) for x in jax.tree.leaves(got, lambda x: isinstance(x, st.ScaledArray)))
    assert worst_error(got, jax.jit(jax.value_and_grad(fn, (0, 1), True))(X, W)) < 3e-3


def test_rescaling_by_hand_measures_and_changes_no_value():
    def fn(x, w):
        return jnp.sum(st.dynamic_rescale_grad(st.dynamic_rescale(x * 3) @ w) ** 2)

    got = jax.jit(st.value_and_grad(fn))(*scaled((X, W)))
    assert worst_error(got, jax.value_and_grad(fn)(X, W)) < 3e-3


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.1, 0.1),))


@jax.custom_jvp
def straight_through(x):
    return jnp.sign(x)


straight_through.defjvp(lambda x, t: (straight_through(*x), *t))

FLOWS = {
    "scan": lambda x, w: lax.scan(lambda h, row: (h @ w + row, h * 2), x[0], x, reverse=True),
    "fori_loop": lambda x, w: lax.fori_loop(0, 5, lambda i, h: h @ w * 1e3, x),
    "while_loop": lambda x, w: lax.while_loop(lambda h: jnp.abs(h).max() < 1e-4, lambda h: h @ w, x),
    "batched while_loop": lambda x, w: jax.vmap(
        lambda x: lax.while_loop(lambda h: jnp.abs(h).max() < 1e-5, lambda h: h @ w, x)
    )(x),
    "cond": lambda x, w: [lax.cond(sign * x[0, 0] > 0, lambda: x @ w * 1e20, lambda: w * 1e-20) for sign in (1, -1)],
    "switch": lambda x, w: lax.switch(jnp.argmax(w[0]) % 3, [lambda: x @ w, lambda: w @ x, lambda: w @ w]),
    "platform_dependent": lambda x, w: lax.platform_dependent(x, w, tpu=jnp.add, default=jnp.matmul),
    "remat": jax.grad(jax.checkpoint(lambda x, w: jnp.sum(jnp.tanh(x @ w) ** 2))),
    "jit": jax.jit(lambda x, w: jax.jit(layer)(x, w) * 2),
    "custom_vjp": jax.grad(lambda x, w: jnp.sum(clip_gradient(x @ w) * w)),
    "custom_jvp": jax.grad(lambda x, w: jnp.sum(straight_through(x @ w) * w)),
    "hessian": lambda x, w: jax.hessian(lambda row: jnp.sum((row @ w) ** 3))(x[0]),
}


@pytest.mark.parametrize("name", FLOWS)
def test_scales_travel_inside_control_flow(name):
    fn = FLOWS[name]
    want = jax.jit(fn)(X, W)
    assert worst_error(run(fn, X, W, policy="fp32"), want) < 2e-6
    assert worst_error(run(fn, X, W, strict=True), want) < 5e-3
    assert set(operand_types(st.autoscale(fn), *scaled((X, W)))) == {NARROW}


def test_a_carry_keeps_its_precision_over_thousands_of_iterations():
    def fn(x):
        return (
            lax.fori_loop(0, 5000, lambda _, total: total + 1e-4 * x, x),
            lax.while_loop(lambda c: c[0] < 5000, lambda c: (c[0] + 1, c[1] * 0.9999), (0, x)),
        )

    assert worst_error(run(fn, W), jax.jit(fn)(W)) < 1e-3


def test_remat_still_rematerializes():
    def loss(w, x):
        return jnp.sum(jnp.sin(x @ w))

    def lowered(fn):
        return jax.jit(st.value_and_grad(fn)).lower(*scaled((W, X))).as_text()

    kept, recomputed = lowered(loss), lowered(jax.checkpoint(loss))
    assert (kept.count("dot_general"), recomputed.count("dot_general")) == (2, 3)
    (remat,) = equations(jax.make_jaxpr(st.value_and_grad(jax.checkpoint(loss)))(*scaled((W, X))).jaxpr, "remat2")
    assert remat.params["differentiated"] and remat.params["prevent_cse"]
    assert "optimization_barrier" in recomputed


@pytest.fixture
def flip():
    primitive = Primitive("test_flip")
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, mlir.lower_fun(lambda x: x[::-1], multiple_results=False))
    yield primitive
    RULES.pop(primitive.name, None)


def test_a_primitive_without_a_rule_runs_wide_and_is_reported(flip):
    def fn(x):
        return flip.bind(x)

    np.testing.assert_array_equal(run(fn, X), X[::-1])
    (use,) = st.report(fn)(scaled(X)).without_rule
    assert use["primitive"] == "test_flip" and use["source"].startswith("test_composition.py:")
    with pytest.raises(NotImplementedError, match=r"'test_flip', used at .*test_composition.py:\d+.*register_rule"):
        run(fn, X, strict=True)


def test_a_registered_rule_gets_narrow_data(flip):
    st.register_rule(flip, lambda x: st.ScaledArray(flip.bind(x.data), x.scale))
    np.testing.assert_array_equal(run(flip.bind, X, strict=True), X[::-1])
    (call,) = equations(jax.make_jaxpr(st.autoscale(flip.bind))(scaled(X)).jaxpr, "test_flip")
    assert call.invars[0].aval.dtype == jnp.float16

    st.register_rule(flip, lambda x: flip.bind(x.data))
    with pytest.raises(TypeError, match="with its scale"):
        run(flip.bind, X)


def test_a_users_error_points_at_the_users_line():
    def fn(x):
        return x @ x[:3]

    with pytest.raises(TypeError, match="dot_general") as caught:
        run(fn, X)
    assert "x @ x[:3]" in "".join(str(entry.statement) for entry in caught.traceback if entry.name == "fn")


@pytest.mark.parametrize("policy", ["fp16", "fp8", "fp8_compact"])
def test_an_optimizers_state_can_wait_in_the_hosts_memory(policy):
    state = st.TrainState.create(apply_fn=None, params={"w": W}, tx=optax.adam(0.1), policy=policy)

    def step(state, there, back):
        state = state.replace(opt_state=there(state.opt_state))
        state = state.apply_gradients(grads=jax.grad(lambda p: jnp.sum(layer(X, p["w"])))(state.params))
        return state.replace(opt_state=back(state.opt_state))

    def to(space):
        return lambda tree: jax.device_put(tree, space)

    host = jax.memory.Space.Host
    offloaded = state.replace(opt_state=to(host)(state.opt_state))
    got = jax.jit(st.autoscale(lambda state: step(state, to(jax.memory.Space.Device), to(host))))(offloaded)
    want = jax.jit(st.autoscale(lambda state: step(state, lambda x: x, lambda x: x)))(state)
    assert_same_bits(jax.device_put(got, jax.memory.Space.Device), want)
