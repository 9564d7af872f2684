import json
import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.experimental import pallas as pl
from PIL import Image

import scaled_training as st
from support import E4M3, equations, l2_error, normal, random_variables

X = normal(0, 16, 8)


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x):
        for name in ("first", "second", "third"):
            x = nn.tanh(nn.Dense(8, name=name)(x))[:, 1:]
        return x


class Nnx(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first, self.second, self.third = (nnx.Linear(size, 8, rngs=rngs) for size in (8, 7, 7))

    def __call__(self, x):
        for layer in (self.first, self.second, self.third):
            x = jnp.tanh(layer(x))[:, 1:]
        return x


def linen_model(outlier):
    variables = random_variables(Linen(), X)
    variables["params"]["second"]["kernel"][0, 0] = outlier  # in a column that the model drops
    return Linen().apply, variables


def nnx_model(outlier):
    model = Nnx()
    model.second.kernel[...] = model.second.kernel[...].at[0, 0].set(outlier)
    graphdef, params = nnx.split(model)
    return lambda params, x: nnx.merge(graphdef, params)(x), params


def stored(params):
    return st.TrainState.create(apply_fn=None, params=params, tx=optax.sgd(1), policy="fp32").params


@pytest.mark.parametrize("make_model", [linen_model, nnx_model])
def test_it_names_the_layer_that_an_outlier_ruins_and_its_override_mends_it(make_model):
    apply, params = make_model(1e6)
    params = stored(params)  # a stored weight has one scale

    def error(policy):
        return l2_error(jax.jit(st.autoscale(apply, policy=policy))(params, X), apply(st.asarray(params), X))

    report = st.report(apply, policy="fp8")(params, X)
    assert report.flagged_layers == ["second"] == report.worst_layers[:1]
    assert "Try: policy=st.Policy.of('fp8').override({'second': 'fp16'})" in str(report)
    assert error("fp8") > 0.5
    assert error(report.suggested_policy) < 0.1


def test_a_healthy_model_has_a_row_per_layer_and_direction_and_no_flag(tmp_path):
    apply, params = linen_model(1.0)
    report = st.report(jax.grad(lambda params: jnp.sum(apply(params, X) ** 2)), policy="fp8")(params)
    formats = {(row["layer"], row["direction"]): row["format"] for row in report.rows}
    for layer in ("first", "second"):
        assert (formats[layer, "forward"], formats[layer, "backward"]) == ("e4m3", "e4m3 e5m2")
    assert formats["third", "forward"] == formats["third", "backward"] == "bfloat16"
    assert (report.flagged_layers, report.without_rule, report.first_non_finite) == ([], [], None)
    assert report.measured_rescales == 4  # the input, two weights and a gradient. The other two scales are bounded.
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["rows"] == report.rows
    report.plot(tmp_path / "ranges.png")
    with Image.open(tmp_path / "ranges.png") as image:
        assert np.asarray(image.convert("L")).std() > 10


def test_its_figures_are_those_of_ml_dtypes():
    x = np.float32([[448, 1.06, 1e-4, 1e-5]])
    (row,) = st.report(lambda x: x @ jnp.eye(4), policy="fp8")(x).rows
    lhs, rounded = row["tensors"][0], x.astype(E4M3).astype(np.float32)
    assert row["layer"].startswith("test_report.py:")
    assert (lhs["scale"], lhs["underflow"], lhs["saturated"], lhs["non_finite"]) == (1, 0.5, 0, 0)
    assert lhs["error"] == pytest.approx(np.median(np.abs(rounded / x - 1)))


def test_it_finds_the_first_layer_to_go_non_finite():
    apply, params = linen_model(1.0)
    params["params"]["second"]["kernel"][0, 3] = np.nan
    report = st.report(apply, policy="fp8")(params, X)
    assert (report.first_non_finite["layer"], report.first_non_finite["direction"]) == ("second", "forward")
    assert "First to go non-finite: second" in str(report)
    assert report.suggested_overrides == {}


def test_a_large_tensor_is_counted_whole_and_hangs_nothing_on_one_core():
    code = """
import os
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import jax, numpy as np, scaled_training as st

x = np.ones((5000, 100), np.float32)
x[:, -20:] = 1e-9
report = st.report(lambda x, w: jax.nn.relu(jax.nn.relu(x @ w).T).T @ w, policy="fp8")(x, np.eye(100, dtype=np.float32))
print(report.rows[0]["tensors"][0]["underflow"], {row["layer"] for row in report.rows})
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=300) == "0.2 {'<string>:9'}\n"


def test_it_sees_every_iteration_of_a_loop():
    def fn(x, weights):
        return jax.lax.scan(lambda x, w: (x @ w, None), x, weights)[0]

    rows = st.report(fn, "fp16")(X, np.float32([np.eye(8) * 2**10] * 3)).rows
    assert [row["iteration"] for row in rows] == [0, 1, 2]
    largest = [row["tensors"][0]["largest"] for row in rows]
    assert largest == pytest.approx(np.abs(X).max() * 2.0 ** np.array([0, 10, 20]), rel=1e-3)


def test_a_training_step_holds_nothing_of_it():
    apply, params = linen_model(1.0)
    jaxpr = jax.make_jaxpr(st.grad(lambda params: apply(params, X).sum(), policy="fp8"))(params)
    assert not jaxpr.effects
    assert not [equation for equation in equations(jaxpr.jaxpr) if "callback" in equation.primitive.name]
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(st.report(apply))(params, X)


def test_the_verdict_says_how_much_matmul_work_is_narrow():
    def kernel(x, w, out):
        out[...] = x[...] @ w[...]

    def model(x, w):
        rows = pl.BlockSpec((4, 16), lambda i: (i, 0))
        specs = {"in_specs": [rows, pl.BlockSpec((16, 16), lambda i: (0, 0))], "out_specs": rows}
        experts = pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), grid=(3,), interpret=True, **specs)
        return experts(x, w), x[:4] @ w

    report = st.report(model, policy="fp8")(normal(0, 12, 16), normal(1, 16, 16))
    assert report.narrow_share == 0.25
    assert "25% of the matmul work is 8-bit" in report.verdict and "pallas_call at test_report.py" in report.verdict
