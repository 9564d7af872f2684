"""The report's end-to-end check, against plain JAX."""

import inspect

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import scaled_training as st
from support import MLP, TOKENS, Transformer, classification, l2_error, normal, random_variables

X = normal(0, 32, 16)


def next_line():
    return f"test_verdict.py:{inspect.currentframe().f_back.f_lineno + 1}"


def error_under(policy, fn, *args):
    return l2_error(st.asarray(jax.jit(st.autoscale(fn, policy=policy))(*args)), jax.jit(fn)(*args))


def test_its_figures_are_those_of_plain_jax():
    params, loss = classification(MLP(), X)
    make_report = st.report(jax.value_and_grad(loss), policy="fp8")
    for x in (X, X[::-1] * 2):
        report = make_report(params, x)
        got, want = jax.jit(st.grad(loss, policy="fp8"))(params, x), jax.jit(jax.grad(loss))(params, x)
        a, b = (np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)]) for tree in (got, want))
        assert report.error == pytest.approx(l2_error(got, want), rel=1e-3) and report.error > 0.02
        assert report.cosine == pytest.approx(a @ b / np.linalg.norm(a) / np.linalg.norm(b), abs=1e-5)
        kernels = got["hidden"]["kernel"], want["hidden"]["kernel"]
        assert report.errors["1/hidden/kernel"] == pytest.approx(l2_error(*kernels), rel=1e-3)
        assert report.is_accurate and report.suggested_policy == report.policy
        assert report.verdict.startswith("Verdict: accurate") and "\n" not in report.verdict


def test_a_function_that_is_already_transformed_is_compared_with_float32_too():
    params, loss = classification(MLP(), X)
    assert st.report(st.grad(loss, policy="fp8"))(params, X).error > 0.02


@pytest.mark.parametrize("policy", ["fp16", "nvfp4"])
def test_a_healthy_transformer_is_not_flagged(policy):
    params, loss = classification(Transformer(), TOKENS)
    report = st.report(jax.value_and_grad(loss), policy=policy)(st.as_scaled_array(params), TOKENS)
    assert report.is_accurate and report.error > 0, report.verdict


@pytest.mark.parametrize(("policy", "wrap"), [("fp16", lambda f: f), ("fp16", jax.checkpoint), ("fp8", jax.checkpoint)])
def test_a_large_offset_is_right_or_mended(policy, wrap):
    params, y = {"w": normal(1, 16, 8), "b": np.full(8, 1e4, np.float32)}, normal(2, 32, 8)

    def loss(params, x):
        return wrap(lambda h: ((h - h.mean(0) - y) ** 2).mean())(x @ params["w"] + params["b"])

    def gradient(params, x):
        return jax.grad(loss)(params, x)["w"]

    report, tolerance = st.report(gradient, policy=policy)(params, X), 0.01 if policy == "fp16" else 0.1
    assert report.is_accurate == (error_under(policy, gradient, params, X) < tolerance)
    assert report.is_accurate == (not report.flagged_layers)
    assert error_under(report.suggested_policy, gradient, params, X) < tolerance


def test_it_finds_the_layer_whose_ordinary_rounding_is_amplified():
    params = {name: normal(i, 16, 16) / 4 for i, name in enumerate(("before", "offset", "after"))}

    def fn(params, x):
        hidden = (x + 300) @ params["offset"]
        return jnp.tanh(hidden - hidden.mean(0) + x @ params["before"]) @ params["after"]

    report = st.report(fn, policy="fp8")(params, X)
    assert max(row["error"] for row in report.rows) < 0.1 < 0.5 < report.error
    assert report.flagged_layers == ["offset"] and report.suggested_overrides == {"offset": "fp16"}
    assert error_under(report.suggested_policy, fn, params, X) < 0.15
    assert st.report(fn, policy="fp8", search=False)(params, X).verdict.startswith("Verdict: INACCURATE")


def test_a_parameter_that_cannot_bear_being_stored_is_flagged():
    params = {"frequencies": np.abs(normal(1, 2, 16)), "w": normal(2, 16, 4)}

    def loss(params):
        return jnp.mean((jnp.sin(8000 * jax.lax.stop_gradient(params["frequencies"])) @ params["w"]) ** 2)

    def stored(policy):
        return st.TrainState.create(apply_fn=None, params=params, tx=optax.sgd(1), policy=policy).params

    report = st.report(jax.grad(loss))(stored("fp16"))
    assert report.flagged_layers == ["frequencies"] and report.storage_error > 0.2
    mended = report.suggested_policy
    assert l2_error(st.grad(loss, policy=mended)(stored(mended)), jax.grad(loss)(params)) < 2e-3
    assert st.report(jax.grad(loss), policy=mended)(stored(mended)).is_accurate


@pytest.mark.parametrize("weight", [0, 1])
def test_a_leftover_cast_is_named_by_its_line(weight):
    lines = []

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            hidden = nn.Dense(8, name="hidden")(x)
            lines.append(next_line())
            small = nn.Dense(1, dtype=jnp.float16, name="leftover")(hidden)
            return 1e-8 * small.astype(jnp.float32).mean() + weight * jnp.mean(hidden**2)

    report = st.report(jax.grad(Model().apply), "fp16")(random_variables(Model(), X), X)
    assert report.errors["params/leftover/bias"] == 1 and "params/leftover/bias" in report.flagged_outputs
    assert {"source": lines[0], "dtype": "float16", "layer": "leftover"} in report.flagged_casts
    assert f"No policy can help the float16 at {lines[0]}" in str(report) and not report.is_accurate


def test_a_bfloat16_model_is_not_flagged():
    model = nn.Sequential([nn.Embed(13, 32, dtype=jnp.bfloat16), nn.gelu, nn.Dense(13, dtype=jnp.bfloat16)])
    params, loss = classification(model, TOKENS)
    report = st.report(jax.value_and_grad(jax.checkpoint(loss)), "fp16")(params, TOKENS)
    assert report.is_accurate and report.error > 1e-3


def test_it_names_the_iteration_of_a_stack_and_overrides_the_whole():
    params = {"blocks": normal(1, 3, 16, 17) / 4, "gain": np.ones((3, 16), np.float32)}
    params["gain"][1, 0], params["blocks"][1, 0] = 1e7, 0

    def fn(params, x):
        return jax.lax.scan(lambda x, p: (jnp.tanh(x * p["gain"] @ p["blocks"])[:, 1:], None), x, params)[0]

    report = st.report(fn, policy="fp8")(params, X)
    assert [row["underflow"] > 0.5 for row in report.rows] == [False, True, False]
    assert "Worst layers: blocks[1]" in str(report) and "covers all of blocks" in str(report)
    assert error_under(report.suggested_policy, fn, params, X) < 0.01


def test_a_resnets_gradient_on_noise_is_flagged():
    class ResNet(nn.Module):
        @nn.compact
        def __call__(self, x):
            def unit(x, features, size):
                return nn.BatchNorm(use_running_average=False)(nn.Conv(features, (size, size), use_bias=False)(x))

            x = nn.relu(unit(x, 16, 3))
            for _ in range(4):
                x = nn.relu(x + unit(nn.relu(unit(nn.relu(unit(x, 4, 1)), 4, 3)), 16, 1))
            return nn.Dense(10)(x.mean((1, 2)))

    images = normal(0, 8, 8, 8, 3)
    variables = random_variables(ResNet(), images)

    @jax.grad
    def gradient(params):
        logits, _ = ResNet().apply({**variables, "params": params}, images, mutable=["batch_stats"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, np.arange(8)).mean()

    report = st.report(gradient, policy="fp8", search=False)(variables["params"])
    assert report.cosine < 0.9 and report.verdict.startswith("Verdict: INACCURATE")


def test_a_whole_step_is_judged_by_the_gradient_that_it_uses():
    model = nnx.Linear(16, 1, dtype=jnp.float16, rngs=nnx.Rngs(0))
    optimizer = st.nnx.Optimizer(model, optax.sgd(0.1))

    def step(model, optimizer, size):
        optimizer.update(model, nnx.grad(lambda model: size * model(X).astype(jnp.float32).mean())(model))

    make_report = st.report(step, search=False)
    assert make_report(model, optimizer, np.float32(1)).is_accurate
    assert make_report(model, optimizer, np.float32(1e-8)).error == 1
    assert optimizer.step[...] == 0


def test_complex_results_are_compared_and_integers_are_not_called_accurate():
    assert st.report(lambda x: jnp.fft.rfft((x * 1e-9).astype(jnp.float16).astype(jnp.float32)))(X).error == 1
    report = st.report(lambda x: jnp.argmax(x @ x.T), "fp16")(X)
    assert not report.is_accurate and "NOT CHECKED" in report.verdict


def test_the_share_counts_only_8_bit_matmuls():
    report = st.report(lambda p, x: jax.nn.softmax(x @ p["w"]), policy="fp8")({"w": normal(1, 16, 8)}, X)
    assert report.eight_bit_share == 0 and " 0% of the matmul work is 8-bit." in report.verdict


def test_a_whole_steps_errors_are_those_of_its_moments_values():
    params, loss = classification(MLP(), X)
    tx = st.optim.dynamic_rescale(optax.adam(1e-3), "fp8", packed=True)

    def step(params, opt_state):
        return tx.update(jax.grad(loss)(params, X), opt_state, params)[1]

    report, gradient = st.report(step)(params, tx.init(params)), st.report(jax.grad(loss), "fp8")(params, X)
    (name,) = (name for name in report.errors if "mu/hidden/kernel" in name)
    assert name.endswith("kernel") and report.errors[name] < 1.5 * gradient.errors["hidden/kernel"]
    assert report.error < 1.5 * gradient.error


@pytest.mark.parametrize(("outlier", "flagged"), [(5, []), (490, ["second"])])
def test_an_int8_layer_whose_input_has_one_huge_channel_is_named(outlier, flagged):
    params = {"first": normal(1, 16, 64) / 4, "second": normal(2, 64, 64) / 8, "head": normal(3, 64, 4) / 8}

    def loss(params, x):
        hidden = jax.nn.gelu(x @ params["first"] + outlier * np.eye(64, dtype=np.float32)[0])
        return jnp.mean((jnp.tanh(hidden @ params["second"]) @ params["head"] - 1) ** 2)

    report = st.report(jax.grad(loss), policy="int8", search=False)(params, X)
    assert (report.flagged_layers, report.is_accurate) == (flagged, not flagged)


def test_a_bound_that_is_too_loose_is_shown_and_mended():
    """One unit has huge weights, but its bias keeps it switched off."""
    params = {"up": normal(1, 16, 32) / 4, "down": normal(2, 32, 16) / 6, "head": normal(3, 16, 4) / 4}
    params["up"][:, 0] *= 1e3
    params["bias"] = np.float32([-1e6] + [-2] * 31)
    params = st.TrainState.create(apply_fn=None, params=params, tx=optax.sgd(1), policy="fp8").params

    def fn(params, x):
        return jax.nn.gelu(x @ params["up"] / 10 + 2 * params["bias"]) @ params["down"] @ params["head"]

    report = st.report(fn, policy="fp8")(params, X)
    assert [bound["layer"] for bound in report.loose_bounds] == ["down"] and not report.is_accurate
    assert "Bounds that are too loose: down (forward; " in str(report)
    assert "down" in report.suggested_overrides and error_under(report.suggested_policy, fn, params, X) < 0.3
