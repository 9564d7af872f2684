"""`policy="auto"`, and the table of chips behind it."""

import pickle
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import scaled_training as st
from scaled_training.core import hardware
from support import assert_same_bits, l2_error, normal

H100, A100 = "NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-80GB"
KINDS = {
    "e4m3": [
        H100,
        *(f"NVIDIA {name}" for name in ("H200", "GH200 480GB", "H20", "B200", "GB300", "L4", "L40S")),
        *("NVIDIA GeForce RTX 4090", "NVIDIA GeForce RTX 5090", "NVIDIA RTX 6000 Ada Generation"),
        *("AMD Instinct MI355X", "TPU7x", "TPU8i", "TPU8t"),
    ],
    "e4m3fnuz": ["AMD Instinct MI300X", "AMD Instinct MI325X"],
    "int8": [
        A100,
        *(
            "NVIDIA A10G",
            "NVIDIA RTX A4000",
            "NVIDIA GeForce RTX 3090",
            "Tesla T4",
            "Quadro RTX 4000",
            "Quadro RTX 5000",
        ),
        *("TPU v5 lite", "TPU v5", "TPU v5p", "TPU v6 lite"),
    ],
    "bfloat16": [
        "TPU v3",
        "TPU v4",
        "TPU v4 lite",
        "AMD Instinct MI250X",
        "Tesla V100-SXM2-16GB",
        "Quadro P4000",
        "cpu",
        "?",
    ],
}


def shapes(**sizes):
    return {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in sizes.items()}


@pytest.mark.parametrize(("kind", "operands"), [(kind, name) for name, kinds in KINDS.items() for kind in kinds])
def test_each_chip_gets_its_fastest_operands_and_fp8s_state(kind, operands):
    policy, fp8 = st.Policy.auto(kind), st.Policy.of("fp8")
    assert (str(policy.operands), policy.name) == (operands, "auto")
    assert all(getattr(policy, x) == getattr(fp8, x) for x in ("params", "first_moment", "second_moment", "frozen"))
    assert eval(repr(policy), {"Policy": st.Policy}) == pickle.loads(pickle.dumps(policy)) == policy


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="earlier releases describe only a TPU that is present")
@pytest.mark.parametrize("kind", ["TPU v2", "TPU v4", "TPU v5e", "TPU v5p", "TPU v6e", "TPU7x", "TPU8i", "TPU8t"])
def test_the_table_agrees_with_jax_on_each_tpu(kind):
    from jax.experimental.pallas import tpu

    info = tpu.get_tpu_info_for_chip(tpu.ChipVersion(kind[3:].strip()), 1)
    rates = {"e4m3": info.fp8_ops_per_second, "int8": info.int8_ops_per_second}
    faster = [name for name, rate in rates.items() if rate > info.bf16_ops_per_second]
    assert [str(st.Policy.auto(kind).operands)] == (faster or ["bfloat16"])
    assert hardware.chip_named(kind).multiplies(st.Format("int8")) == (info.int8_ops_per_second > 0)


def test_the_default_is_the_first_device_and_a_new_card_is_known_by_its_capability(monkeypatch):
    assert st.Policy.of("auto") == st.Policy.auto(jax.devices()[0].device_kind)
    for capability, operands in (("12.0", "e4m3"), ("8.6", "int8"), ("7.0", "bfloat16"), ("gfx1100", "bfloat16")):
        device = types.SimpleNamespace(device_kind="A new card", compute_capability=capability)
        monkeypatch.setattr(jax, "devices", lambda device=device: [device])
        assert str(st.Policy.auto().operands) == operands


@pytest.mark.parametrize(("kind", "large"), [(H100, {"e4m3", "e5m2"}), (A100, {"int8"}), ("TPU v4", {"bfloat16"})])
@pytest.mark.parametrize("rows", [1, 65536])
def test_the_weights_shape_decides_and_never_the_batch(kind, large, rows):
    def apply(p, x):
        return jnp.tanh(jnp.tanh(x @ p["large"]) @ p["thin"]) @ p["head"]

    params, x = shapes(large=(4096, 4096), thin=(4096, 192), head=(192, 8)), shapes(x=(rows, 4096))["x"]
    for fn in (apply, jax.grad(lambda p, x: apply(p, x).var(), (0, 1))):
        products = st.plan(fn, st.Policy.auto(kind))(params, x).products
        assert {row[side] for row in products if row["layer"] == "large" for side in ("lhs", "rhs")} <= large
        assert {row["lhs"] for row in products if row["layer"] == "thin"} == {"bfloat16"}


@pytest.mark.parametrize(
    ("policy", "operands", "reason"),
    [
        (st.Policy.auto(H100), "bfloat16", "has no 8-bit kernel"),
        (st.Policy.auto("NVIDIA B200"), "e4m3", "policy"),
        ("fp8", "e4m3", "policy; at bfloat16's speed on Hopper and Ada"),
    ],
)
def test_a_ragged_product_is_fp8_only_where_that_is_faster(policy, operands, reason):
    def experts(p, x):
        return lax.ragged_dot(x["x"], p["w"], np.int32([3, 5]))

    (row,) = st.plan(experts, policy)(shapes(w=(2, 2048, 2048)), shapes(x=(8, 2048))).products
    assert (row["lhs"], row["reason"]) == (operands, reason)


def test_a_convolution_is_bfloat16():
    arrays = shapes(x=(1, 2048, 8), kernel=(2048, 2048, 3))
    (row,) = st.plan(lambda p: lax.conv(p["x"], p["kernel"], (1,), "SAME"), st.Policy.auto(H100))(arrays).products
    assert (row["lhs"], row["reason"]) == ("bfloat16", "has no 8-bit kernel")


@pytest.mark.parametrize(("kind", "least", "most"), [(H100, 0.02, 0.1), (A100, 5e-3, 0.03), ("cpu", 1e-3, 0.01)])
def test_it_computes_in_those_formats_and_stores_what_fp8_does(kind, least, most):
    params, x = {"w": normal(0, 2048, 2048) / 45, "base": normal(1, 8, 32)}, normal(2, 4, 2048)

    def loss(params):
        return jnp.mean(jnp.tanh(x @ params["w"]) ** 2)

    def leaves(policy):
        create = st.TrainState.create
        small = {"w": params["w"][:32, :32], "base": params["base"]}
        return jax.tree.leaves(create(apply_fn=None, params=small, tx=optax.adam(1), policy=policy, frozen=["base"]))

    assert least < l2_error(jax.jit(st.grad(loss, policy=st.Policy.auto(kind)))(params), jax.grad(loss)(params)) < most
    assert_same_bits(leaves(st.Policy.auto(kind)), leaves("fp8"))
