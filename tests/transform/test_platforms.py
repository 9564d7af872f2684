"""What each chip is sent. Lowering needs no device, so every platform is checked on any machine."""

import dataclasses
import importlib.util
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import scaled_training as st
from scaled_training.core.xla import chips, scheduling
from scaled_training.experiments.benchmarks.compiled import cards, hlo, roofline
from support import COMPUTE_PRESETS, l2_error, normal, worst_error

AMPERE, ADA, HOPPER, BLACKWELL = 8.0, 8.9, 9.0, 10.0
PARAMS, X = {"w": normal(0, 64, 96)}, normal(1, 32, 64)
BLOCK_PRESETS = ("mxfp8", "fp8_blockwise", "mxfp4", "nvfp4")


def gradients(policy, matmul=jnp.matmul):
    return st.grad(lambda params, x: jnp.sum(jnp.tanh(matmul(x, params["w"]))), (0, 1), policy=policy)


def lowered(platform, function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=(platform,)).as_text()


@pytest.fixture
def for_card(monkeypatch):
    def lower(capability, function, *args):
        monkeypatch.setattr(chips, "_capability", lambda context: capability)
        return lowered("cuda", function, *args)

    return lower


def products(text, name="dot_general"):
    """The line and the operands' types of each product."""
    lines = [line for line in text.splitlines() if re.search(rf"{name}\b.*: \(.*\) ->", line)]
    return [(line, tuple(re.findall(r"tensor<[\dx]*(\w+)>", line[line.rindex(": (") :])[:-1])) for line in lines]


def types(text, name="dot_general"):
    return sorted(operands for _, operands in products(text, name))


@pytest.mark.parametrize("card", [ADA, HOPPER, BLACKWELL])
def test_fp8_gemms_name_the_algorithm_with_float32_sums(card, for_card):
    text = for_card(card, gradients("fp8"), PARAMS, X)
    assert types(text) == [("f8E4M3FN", "f8E4M3FN"), ("f8E5M2", "f8E4M3FN"), ("f8E5M2", "f8E4M3FN")]
    for line, _ in products(text):
        assert "accumulation_type = f32" in line and "allow_imprecise_accumulation = false" in line
        assert "contracting_dims = [1] x [0]" not in line  # the form whose algorithm XLA drops on several devices
        assert line.endswith("xbf16>")


def test_a_card_without_fp8_units_multiplies_the_same_values_in_bfloat16(for_card):
    text = for_card(AMPERE, gradients("fp8"), PARAMS, X)
    assert types(text) == [("bf16", "bf16")] * 3
    assert "f8E4M3FN" in text and "algorithm" not in text


@pytest.mark.parametrize(("x", "w"), [(X[:1], X.T), (X[0], X.T), (X, X.T[:, :1])], ids=["row", "vector", "column"])
def test_a_product_that_refuses_the_algorithm_is_bfloat16(x, w, for_card):
    assert types(for_card(HOPPER, st.autoscale(jnp.matmul, policy="fp8"), x, w)) == [("bf16", "bf16")]


@pytest.mark.parametrize(("rows", "dtype"), [(4, "bf16"), (8, "f8E4M3FN")])
def test_so_is_one_that_sharding_cuts_into_single_rows(rows, dtype, for_card):
    x = jax.device_put(X[:rows], jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:4], "batch"), jax.P("batch")))
    assert types(for_card(HOPPER, st.autoscale(jnp.matmul, policy="fp8"), x, PARAMS["w"])) == [(dtype, dtype)]


@pytest.mark.parametrize(("card", "dtype"), [(HOPPER, "bf16"), (BLACKWELL, "f8E4M3FN")])
def test_a_ragged_product_is_fp8_only_where_the_hardware_sums_in_float32(card, dtype, for_card):
    ragged = st.autoscale(lambda x, w: lax.ragged_dot(x, w, np.int32([20, 12])), policy="fp8")
    text = for_card(card, ragged, X, normal(0, 2, 64, 8))
    assert [operands[:2] for operands in types(text, "(?:ragged_dot|dot_general)")] == [(dtype, dtype)]


@pytest.mark.parametrize("policy", ["fp8", "nvfp4"])
def test_an_export_runs_on_any_card(policy):
    text = jax.export.export(jax.jit(gradients(policy)), platforms=("cuda",))(PARAMS, X).mlir_module()
    assert text.count("xbf16>, tensor<") >= 3
    assert "algorithm" not in text and "block_scaled_dot" not in text


@pytest.mark.parametrize(
    ("policy", "data", "scale"),
    [
        ("mxfp8", "f8E4M3FN", "f8E8M0FNU"),
        ("fp8_blockwise", "f8E4M3FN", "f8E8M0FNU"),
        ("mxfp4", "f8E4M3FN", "f8E8M0FNU"),
        ("nvfp4", "f4E2M1FN", "f8E4M3FN"),
    ],
)
def test_only_blackwell_gets_block_scaled_matmuls(policy, data, scale, for_card):
    newest, older = (for_card(card, gradients(policy), PARAMS, X) for card in (BLACKWELL, HOPPER))
    assert types(newest, 'block_scaled_dot"?') == [(data, data, scale, scale)] * 3
    assert types(older).count(("bf16", "bf16")) == 3 and "block_scaled_dot" not in older


@pytest.mark.skipif(not importlib.util.find_spec("jax_cuda13_plugin"), reason="needs the h100 extra, though no GPU")
@pytest.mark.parametrize(
    ("capability", "policy", "count", "triton", "kernel"),
    [
        ((8, 0), "fp8", 1, True, "bf16"),
        ((8, 9), "fp8", 1, True, "f8 __cublas$lt$matmul$f8"),
        ((9, 0), "fp8", 1, True, "f8 __cublas$lt$matmul$f8"),
        ((9, 0), "fp8", 4, True, "f8 __cublas$lt$matmul$f8"),
        ((8, 0), "int8", 1, True, "s8"),
        ((9, 0), "int8", 4, True, "s8"),
        ((10, 0), "nvfp4", 4, True, "f4 __cudnn$blockScaledDot"),
        ((10, 0), "nvfp4", 1, False, "f4 __cudnn$blockScaledDot"),
        *[((10, 0), name, 1, on, "f8 __cudnn$blockScaledDot") for name in ("mxfp8", "mxfp4") for on in (True, False)],
    ],
)
def test_the_kernels_that_xla_compiles_for_each_card(capability, policy, count, triton, kernel):
    mesh = cards.absent_mesh(dataclasses.replace(cards.H100, capability=capability), count)
    w = jax.ShapeDtypeStruct((512, 1024), jnp.float32, sharding=jax.NamedSharding(mesh, jax.P()))
    x = jax.ShapeDtypeStruct((256, 512), jnp.float32, sharding=jax.NamedSharding(mesh, jax.P(*mesh.axis_names)))
    options = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": triton}
    text = jax.jit(gradients(policy)).lower({"w": w}, x).compile(options).as_text()
    targets = [
        (each.operand_type + " " + each.instruction.attribute(r'custom_call_target="(.*?)"')).strip()
        for each in roofline.kernels(hlo.read_entry(text))
    ]
    assert targets.count(kernel) == 3
    assert text.count("ALG_DOT_ANY_F8_ANY_F8_F32") == (3 if "cublas" in kernel else 0)


@pytest.mark.skipif(not importlib.util.find_spec("jax_cuda13_plugin"), reason="needs the h100 extra, though no GPU")
@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize("is_ragged", [False, True])
def test_int8_operands_lie_in_memory_with_their_contraction_last(is_ragged, count):
    mesh = cards.absent_mesh(cards.A100, count)
    w = jax.ShapeDtypeStruct((2, 512, 768)[not is_ragged :], jnp.float32, sharding=jax.NamedSharding(mesh, jax.P()))
    x = jax.ShapeDtypeStruct((4096, 512), jnp.float32, sharding=jax.NamedSharding(mesh, jax.P(*mesh.axis_names)))
    matmul = (lambda x, w: lax.ragged_dot(x, w, np.int32([1000, 3096]))) if is_ragged else jnp.matmul
    text = jax.jit(gradients("int8", matmul)).lower({"w": w}, x).compile({"xla_gpu_autotune_level": 0}).as_text()
    dots = re.findall(r"= s32\S+ dot\((\S+), (\S+)\).*lhs_contracting_dims=.(\d).*rhs_contracting_dims=.(\d)", text)
    minor_axes = dict(re.findall(r"(%\S+) = s8\[\S*\]\{(\d).* parameter", text))
    assert [[minor_axes[a], minor_axes[b]] == axes for a, b, *axes in dots] == [True] * 3


def test_a_gpu_gets_int8_operands_through_words_that_hold_the_same_bytes():
    assert lowered("cuda", gradients("int8"), PARAMS, X).count("optimization_barrier %") >= 6
    codes = np.arange(-21, 21, dtype=np.int8).reshape(2, 3, 7)
    np.testing.assert_array_equal(scheduling._through_words(codes), codes)


@pytest.mark.parametrize(("platform", "dtype"), [("rocm", "f8E4M3FNUZ"), ("cuda", "bf16"), ("tpu", "bf16")])
def test_only_amd_is_sent_matmuls_in_its_formats(platform, dtype):
    policy = st.Policy(operands="e4m3fnuz", gradient_operands="e5m2fnuz")
    assert types(lowered(platform, st.autoscale(jnp.matmul, policy=policy), X, PARAMS["w"])) == [(dtype, dtype)]


@pytest.fixture
def as_the_newest_card(monkeypatch):
    """The CPU runs the code that is meant for a GPU, with plain arithmetic for the two kernels that it lacks."""

    def scaled_matmul(a, b, a_scales, b_scales, preferred_element_type):
        size = 16 if a.dtype == jnp.float4_e2m1fn else 32
        a, b = (x.astype(float) * jnp.repeat(s.astype(float), size, 2) for x, s in ((a, a_scales), (b, b_scales)))
        return jnp.einsum("bmk,bnk->bmn", a, b).astype(preferred_element_type)

    def switch():
        monkeypatch.setattr(lax, "platform_dependent", lambda *args, default, **_: default(*args))
        monkeypatch.setattr(chips, "specialize", lambda usual, _, *operands: usual(*operands))
        monkeypatch.setattr(jax.nn, "scaled_matmul", scaled_matmul)
        monkeypatch.setattr(lax, "DotAlgorithmPreset", type("Presets", (), {"ANY_F8_ANY_F8_F32": None}))

    yield switch
    jax.clear_caches()


@pytest.mark.parametrize("policy", ["fp8", *BLOCK_PRESETS])
def test_a_gpus_transposed_and_packed_operands_give_the_cpus_result(policy, as_the_newest_card):
    def contract(x, w):
        return jnp.einsum("btk,kbn->tbn", x, w, precision="default") / 8

    args = {"w": normal(0, 140, 2, 20)}, normal(1, 2, 9, 140)
    on_cpu = jax.jit(gradients(policy, contract))(*args)
    as_the_newest_card()
    assert l2_error(jax.jit(gradients(policy, contract))(*args), on_cpu) < 1e-2


@pytest.mark.parametrize("policy", sorted({*COMPUTE_PRESETS, "fp8_minimal"}))
def test_a_tpu_is_sent_no_type_that_it_lacks(policy):
    def create():
        return st.TrainState.create(apply_fn=None, params=PARAMS, tx=optax.adam(1e-3), policy=policy)

    def step(state):
        return state.apply_gradients(grads=gradients(policy)(state.params, X)[0])

    text = lowered("tpu", step, jax.eval_shape(create))
    assert "E8M0" not in text and "E2M1" not in text and "algorithm" not in text
    # It can hold and convert float16, but has no arithmetic in it.
    with_float16 = set(re.findall(r"= \"?stablehlo\.(\w+).*[x<]f16>", text))
    assert with_float16 <= {"convert", "bitcast_convert", "optimization_barrier", "select", "broadcast_in_dim"}
    if policy == "fp8":
        assert all("f8" in a and "f8" in b and "HIGHEST" not in line for line, (a, b) in products(text))


@pytest.mark.parametrize("name", ["dot_general", "convolution"])
def test_a_tpu_multiplies_all_of_float16s_bits(name):
    def convolve(x, w):
        return lax.conv(x[..., None], w.T[..., None], (1,), "VALID")

    text = lowered("tpu", gradients("fp16", convolve if name == "convolution" else jnp.matmul), PARAMS, X)
    assert types(text, name) == [("f32", "f32")] * 3
    assert all(re.search(r"HIGH\b.*HIGH\b", line) for line, _ in products(text, name))


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="earlier releases always get float32 copies")
def test_a_cpu_with_bfloat16_instructions_is_given_bfloat16(monkeypatch):
    results = []
    for has_them, dtype in ((False, "f32"), (True, "bf16")):
        monkeypatch.setattr(chips, "cpu_multiplies_bfloat16", lambda has_them=has_them: has_them)
        assert types(lowered("cpu", gradients("bf16"), PARAMS, X)) == [(dtype, dtype)] * 3
        results.append(jax.jit(gradients("bf16"))(PARAMS, X))
    assert l2_error(*results) < 4e-3


def test_a_block_scale_is_a_byte_that_reads_as_e8m0():
    held = st.as_scaled_array(X * 2.0**-40, "e4m3", block_size=32)
    assert jnp.float8_e8m0fnu not in [leaf.dtype for leaf in jax.tree.leaves(held)]
    wanted = 2 ** np.ceil(np.log2(np.abs(X).reshape(32, 2, 32).max(-1) / 448) - 40)
    np.testing.assert_array_equal(np.asarray(held.scale).astype(np.float64), wanted)
    assert worst_error(st.ScaledArray(held.data, held.scale, 32), held) == 0


def test_specialized_code_can_be_mapped_and_close_over_tracers():
    def shifted(x, up, down):
        return chips.specialize(lambda x: x + up, {lambda target: target.platform == "cpu": lambda x: x - down}, x)

    sign = -2 if jax.default_backend() == "cpu" else 1
    mapped = jax.vmap(shifted, (None, 0, 0))
    for function in (mapped, jax.jit(mapped)):
        np.testing.assert_array_equal(function(X[0], X[:, 0], 2 * X[:, 0]), X[0] + sign * X[:, :1])
