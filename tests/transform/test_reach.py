"""How much of the matmul work is 8-bit, and what users are told of kernels that no policy can enter."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl

import scaled_training as st
from support import normal

X, PARAMS = normal(0, 32, 16), {name: normal(seed, 16, 16) / 4 for seed, name in enumerate(["first", "experts"])}
ONE_LAYER = 2 * 32 * 16 * 16


def kernel_matmul(x, w, **options):
    def kernel(x, w, out):
        out[...] = x[...] @ w[...]

    rows = pl.BlockSpec((8, 16), lambda i: (i, 0))
    specs = {"in_specs": [rows, pl.BlockSpec((16, 16), lambda i: (0, 0))], "out_specs": rows}
    return pl.pallas_call(
        kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), grid=(4,), interpret=True, **specs, **options
    )(x, w)


def model(layers=1, **options):
    def apply(params, x):
        x, _ = lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, jnp.stack([params["first"]] * layers))
        return kernel_matmul(x, params["experts"], **options)

    return apply


@pytest.mark.parametrize("estimate", [None, 3 * ONE_LAYER])
def test_a_kernel_has_a_row_and_counts_by_its_estimate_or_its_own_matmuls(estimate):
    fn = model(cost_estimate=estimate and pl.CostEstimate(flops=estimate, transcendentals=0, bytes_accessed=0))
    plan, share = st.plan(fn, "fp8")(PARAMS, X), 0.25 if estimate else 0.5
    (kernel,) = plan.kernels
    assert (kernel["layer"], kernel["primitive"], kernel["operations"]) == (
        "experts",
        "pallas_call",
        estimate or ONE_LAYER,
    )
    assert [row["operations"] for row in plan.products] == [ONE_LAYER]
    assert f"inside pallas_call at {kernel['source']}" in str(plan) and kernel["source"].startswith("test_reach.py:")
    assert f"{share:.0%} is 8-bit" in str(plan)
    assert plan.eight_bit_share == st.report(fn, "fp8")(PARAMS, X).eight_bit_share == share


@pytest.mark.parametrize(("policy", "layers", "count"), [("fp8", 1, 1), ("int8", 1, 1), ("fp8", 3, 0), ("bf16", 1, 0)])
def test_tracing_warns_once_if_kernels_hold_over_a_quarter_of_the_work(policy, layers, count):
    step = jax.jit(st.autoscale(model(layers), policy=policy))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        step(PARAMS, X), step(PARAMS, X)
    assert [
        "50% of the matmul work" in str(each.message) and "test_reach.py" in str(each.message) for each in caught
    ] == [True] * count


def test_work_inside_shard_map_counts_for_all_devices():
    mesh = jax.sharding.Mesh(jax.devices()[:4], "batch")
    sharded = jax.shard_map(jnp.matmul, mesh=mesh, in_specs=(jax.P("batch"), jax.P()), out_specs=jax.P("batch"))
    assert [row["operations"] for row in st.plan(sharded, "fp8")(X, PARAMS["first"]).products] == [ONE_LAYER]


def test_strict_says_that_a_kernel_would_run_as_written():
    with pytest.raises(NotImplementedError, match=r"'pallas_call'.*run it as written"):
        st.autoscale(model(), policy="fp8", strict=True)(PARAMS, X)


def test_a_symbolic_batch_is_refused_in_plain_words():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 16"), np.float32)
    with pytest.raises(ValueError, match=r"Shapes must be fixed.*\(batch, 16\)"):
        jax.export.export(jax.jit(st.autoscale(jnp.matmul, policy="fp8")))(x, PARAMS["first"])
