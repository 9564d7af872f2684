"""The integer, logarithmic, 4-bit and unsigned formats, against ml_dtypes and plain NumPy."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from flax import serialization

import scaled_training as st
from scaled_training.core.numerics import noise, rounding
from support import E4M3, E5M2, assert_same_bits, normal, nvfp4

HALF_BYTES = np.arange(16, dtype=np.uint8)
CODES = {
    "e2m1": HALF_BYTES.view(ml_dtypes.float4_e2m1fn).astype(np.float32),
    "int4": HALF_BYTES.view(ml_dtypes.int4).astype(np.float32),
    "log4": np.float32([0, *2 ** (np.arange(15) / 2)]),
}
FORMATS = [
    st.Format("int8", 32),
    st.Format("int4", 32),
    st.Format("e2m1", 32),
    st.Format("log4", 32),
    st.Format("e4m3", (4, 8)),
    st.Format("e2m1", (16, 16), scale="e4m3"),
]


def unpacked(data):
    return np.stack([data & 15, data >> 4], -1).reshape(*data.shape[:-1], -1)


@pytest.mark.parametrize("name", CODES)
def test_every_half_byte_decodes_and_encodes(name):
    format, data = st.Format(name, 32), np.arange(256, dtype=np.uint8)
    values = rounding.decode_as(data, format)
    assert_same_bits(values, CODES[name][unpacked(data)])
    assert_same_bits(format.grid.looked_up(jnp.arange(16)), CODES[name])  # as on an accelerator
    np.testing.assert_array_equal(rounding.cast(values, format), data)


@pytest.mark.parametrize("name", ["e2m1", "int4", "int8"])
def test_nearest_breaks_ties_as_ml_dtypes_and_numpy_do(name):
    format = st.Format(name, 32)
    x = np.arange(-format.largest, format.largest, 0.25, np.float32)
    x = np.concatenate([x, np.nextafter(x, np.float32(9e9)), np.nextafter(x[1:], np.float32(-9e9)), x[:1]])
    want = x.astype(ml_dtypes.float4_e2m1fn).astype(np.float32) if name == "e2m1" else np.rint(x)
    np.testing.assert_array_equal(rounding.decode_as(rounding.cast(x, format), format), want)


@pytest.mark.parametrize("name", ["e2m1", "int4", "int8"])
def test_stochastic_rounding_is_unbiased(name):
    format, x = st.Format(name, 32), np.float32([0.1, -0.7, 2.0, 2.3, -4.4, 5.9])
    bits = noise.noise_bits(np.uint32(1), (1 << 16, 6))
    got = np.asarray(rounding.decode_as(rounding.cast(jnp.broadcast_to(x, bits.shape), format, bits), format))
    np.testing.assert_allclose(got.mean(0, np.float64), x, atol=0.016)
    assert [len(set(column)) for column in got.T] == [2, 2, 1, 2, 2, 2]


@pytest.mark.parametrize(("dtype", "fold"), [(np.float16, 2.0**29), (E5M2, 2.0**29), (E4M3, 2.0**14)])
def test_an_unsigned_float_reads_old_codes_as_before_and_doubles_their_range(dtype, fold):
    format, size = st.Format(dtype, signed=False), np.dtype(dtype).itemsize
    data = np.arange(256**size // 2).astype(f"u{size}").view(dtype)
    with np.errstate(invalid="ignore"):
        plain = data.astype(np.float32)
    np.testing.assert_array_equal(rounding.decode_as(data, format), plain)
    normals = plain[np.isfinite(plain) & (plain >= float(jnp.finfo(dtype).smallest_normal))]
    for x in (normals, normals / np.float32(fold)):
        np.testing.assert_array_equal(rounding.decode_as(rounding.cast(x, format), format), x)


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_a_stored_tensor_has_its_size_range_and_special_values(format):
    store = jax.jit(lambda x: st.as_scaled_array(x, format))
    x = np.float32(np.random.default_rng(0).uniform(1, 2, (19, 67)))
    held, (rows, columns) = store(x), (1, *format.block)[-2:]
    assert (held.shape, held.format, held.data.nbytes) == (x.shape, format, 19 * (34 if format.bits == 4 else 67))
    assert held.scale.nbytes == -(-19 // rows) * -(-67 // columns)
    assert_same_bits(serialization.from_bytes(store(0 * x), serialization.to_bytes(held)), held)
    for size in (0, 1e-30, 1, 1e30):
        np.testing.assert_allclose(store(x * size), x * size, rtol=0.07 if format.bits == 8 else 0.26)
    for bad in (np.nan, np.inf):
        x[0, 0] = bad
        for got in (np.asarray(store(x)), st.asarray(st.autoscale(lambda x: x * 2, policy="fp32")(store(x)))):
            assert not np.isfinite(got[0, 0]) and np.isfinite(got[16:]).all()


def test_nvfp4_is_transformer_engines_arithmetic():
    x = normal(0, 32, 64) * np.exp(normal(1, 32, 1))
    for block in ((1, 16), (16, 16)):
        held = st.as_scaled_array(x, st.Format("e2m1", block, scale="e4m3"))
        assert (held.scale.dtype, held.outer_scale.dtype) == (E4M3, np.float32)
        np.testing.assert_allclose(held, nvfp4(x, block), rtol=1e-6)


def test_a_stack_in_blocks_is_scanned_as_it_is_stored():
    for format in FORMATS[-2:]:
        held = st.as_scaled_array(normal(0, 3, 16, 16), format)
        sums = st.autoscale(lambda xs: jax.lax.map(jnp.sum, xs), policy="fp32")(held)
        np.testing.assert_allclose(sums, np.asarray(held).sum((1, 2)), rtol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"params": st.Format("log4", 32)}, "no negative values"),
        ({"weight_operands": st.Format("e4m3", (64, 64))}, "same block size"),
        ({"hadamard_size": 12}, "power of two"),
        ({"operands": st.Format("int8", 32)}, "Operands can't be"),
    ],
)
def test_a_policy_refuses_what_cannot_work(changes, message):
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(st.Policy.of("mxfp8"), **changes)


def test_a_policys_text_makes_it_again():
    policy = dataclasses.replace(st.Policy.of("nvfp4"), frozen=st.Format("int4", 64))
    assert eval(repr(policy), {"Policy": st.Policy, "Format": st.Format}) == policy


def test_replacing_a_policys_fields_gives_what_the_constructor_does():
    eight_bits = {"operands": "e4m3", "gradient_operands": "e5m2"}
    for start in (st.Policy.of("fp16"), pickle.loads(pickle.dumps(st.Policy())), st.Policy().override({})):
        assert dataclasses.replace(start, **eight_bits) == st.Policy(**eight_bits)
        assert dataclasses.replace(start, params="bfloat16").frozen == st.Format("bfloat16")
    chosen = st.Policy(frozen=st.Policy().frozen)
    assert dataclasses.replace(chosen, **eight_bits).frozen == st.Format("float16")
