"""What is left after compilation, on whatever device runs the tests. XLA may drop a cast that is undone at once."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import scaled_training as st
from support import E4M3, E5M2, normal, worst_error

SIXTEEN_BITS = [("fp16", np.float16), ("bf16", jnp.bfloat16)]
X = np.random.default_rng(0).uniform(1, 1.7, (64, 32)).astype(np.float32)  # normal in every format, under any scale


def rounded(x, dtype):
    return x.astype(dtype).astype(np.float32)


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16, E4M3, E5M2])
def test_a_conversion_that_is_widened_at_once(dtype):
    got = jax.jit(lambda x: st.asarray(st.as_scaled_array(x, dtype)))(X)
    np.testing.assert_array_equal(got, rounded(X, dtype))


@pytest.mark.parametrize(("policy", "dtype"), SIXTEEN_BITS)
def test_a_product_that_the_backward_pass_reads(policy, dtype):
    x, w = rounded(X, dtype), np.float32(np.eye(32) + np.eye(32, k=1) / 64)
    got = jax.jit(st.grad(lambda gain: jnp.sum(gain * jnp.matmul(x, w)), policy=policy))(np.ones_like(x))
    np.testing.assert_array_equal(got, rounded(x @ w, dtype))


@pytest.mark.parametrize(("policy", "dtype"), [*SIXTEEN_BITS, ("fp8", E4M3), ("mxfp8", E4M3)])
def test_the_operands_of_a_matmul_that_xla_turns_into_a_multiplication(policy, dtype):
    a, b = X[:, :1], X[:1]
    got = jax.jit(st.autoscale(jnp.matmul, policy=policy))(a, b)
    np.testing.assert_allclose(got, rounded(a, dtype) * rounded(b, dtype), rtol=1e-6)


@pytest.mark.parametrize("policy", ["bf16", "fp8", "mxfp8"])
def test_a_large_weight_gradient(policy):
    x, w = normal(0, 16, 320), normal(1, 320, 256)
    gradient = np.asarray(jax.jit(st.grad(lambda w, x: jnp.sum(jnp.sin(x @ w["w"])), policy=policy))({"w": w}, x)["w"])
    assert np.abs(gradient).max() > 1
    np.testing.assert_array_equal(gradient, rounded(gradient, jnp.bfloat16))


def test_a_long_fp8_sum_keeps_its_small_terms():
    a, b = (rounded(np.random.default_rng(seed).uniform(1, 1.7, (32, 16384)), E4M3) for seed in (0, 1))
    got = jax.jit(st.autoscale(lambda a, b: a @ b.T, policy="fp8"))(a, b)
    np.testing.assert_allclose(got, a.astype(np.float64) @ b.T, rtol=2e-3)


def cuda_text(jitted, args):
    return jitted.trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def large_gradients(policy="fp8"):
    gradients = st.grad(lambda w, x: jnp.sum(jnp.tanh(x @ w["w"])), (0, 1), policy=policy)
    return jax.jit(gradients), ({"w": normal(0, 512, 1024)}, normal(1, 256, 512))


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU with FP8 units")
def test_matmuls_become_fp8_gemms():
    gradients, args = large_gradients()
    compiled = gradients.lower(*args).compile()
    assert re.findall(r'custom_call_target="(__cublas.*?)"', compiled.as_text()) == ["__cublas$lt$matmul$f8"] * 3


def test_layout_hints_reach_a_gpu_but_not_an_export():
    gradients, args = large_gradients()
    assert "LayoutConstraint" in cuda_text(gradients, args)
    exported = jax.export.export(gradients, platforms=("cuda", "cpu"))(*args)
    assert "f8E4M3FN" in exported.mlir_module()
    assert worst_error(exported.call(*args), gradients(*args)) < 1e-2


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_program_has_no_layout_hint_to_gather_its_batch_for(axis_type):
    gradients, (w, x) = large_gradients()
    mesh = jax.make_mesh((2,), ("batch",), (axis_type,))
    args = jax.device_put((w, x), (NamedSharding(mesh, jax.P()), NamedSharding(mesh, jax.P("batch"))))
    text = cuda_text(gradients, args)
    assert "f8E4M3FN" in text
    assert "LayoutConstraint" not in text


@pytest.mark.parametrize("transform", [lambda fn: fn, jax.vmap])
def test_a_gpu_is_told_to_keep_each_16_bit_cast(transform):
    round_trip = jax.jit(transform(lambda x: st.asarray(st.as_scaled_array(x))))
    text = cuda_text(round_trip, [X])
    assert re.search(r"optimization_barrier .*xf16>", text)


@pytest.mark.parametrize("policy", ["bf16", "mxfp8"])
def test_a_gpu_is_told_to_keep_a_weight_gradients_rounding(policy):
    program = cuda_text(*large_gradients(policy))
    main = program[: program.index("func.func private")]  # operands are rounded in functions of their own
    assert re.search(r"optimization_barrier .*<512x1024xbf16>", main)


@pytest.mark.parametrize("policy", ["bf16", "fp16", "mxfp8"])
def test_a_cpu_does_not_fuse_a_softmax_into_its_matmul(policy):
    """That kernel would repeat the product for each piece of a long row."""
    scores = jax.jit(st.autoscale(lambda x, w: jax.nn.log_softmax(x @ w.T), policy=policy))
    shapes = (jax.ShapeDtypeStruct((rows, 576), np.float32) for rows in (36, 49152))
    (kernel,) = (text for text in scores.lower(*shapes).compile().as_text().split("\n\n") if " dot(" in text)
    assert " reduce(" not in kernel


def test_a_cpu_does_not_convert_a_whole_fp8_stack_in_each_iteration():
    def loss(params, x):
        return jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, params["layers"])[0].sum()

    text = jax.jit(st.grad(loss, policy="fp8")).lower({"layers": normal(0, 5, 32, 32)}, X).compile().as_text()
    assert re.search(r"u8\[5,64,32\]\S* dynamic-update-slice", text)
    assert not re.search(r"f8e4m3fn\[5,64,32\]\S* convert", text)
