"""Rounding, against ml_dtypes and gfloat."""

import gfloat
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gfloat import formats as gfloat_formats

import scaled_training as st
from scaled_training.core.numerics import noise, rounding, scaling
from support import E4M3, E5M2, assert_same_bits, normal

FNUZ = [jnp.float8_e4m3fnuz, jnp.float8_e5m2fnuz]
NARROW = [E4M3, E5M2, *FNUZ, jnp.float16, jnp.bfloat16]


def every_value(dtype):
    size = np.dtype(dtype).itemsize
    with np.errstate(invalid="ignore"):
        x = np.arange(256**size).astype(f"u{size}").view(dtype).astype(np.float32)
        return np.where(np.isnan(x), np.float32(np.nan), x)


def ties_and_their_neighbours(dtype):
    grid = np.unique(every_value(dtype).astype(np.float64))
    grid = grid[np.isfinite(grid)]
    ties = ((grid[1:] + grid[:-1]) / 2).astype(np.float32)
    return np.concatenate([ties, np.nextafter(ties, np.float32(np.inf)), np.nextafter(ties, np.float32(-np.inf))])


def assert_same_values(got, want):
    got, want = np.asarray(got).astype(np.float32), np.asarray(want).astype(np.float32)
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


@pytest.mark.parametrize("dtype", NARROW)
def test_nearest_equals_ml_dtypes_on_every_float16_and_every_tie(dtype):
    x = np.concatenate([every_value(jnp.float16), ties_and_their_neighbours(dtype), np.float32([3e10, -3.4e38])])
    x = x[~(np.abs(x) < 2.0**-126) | (x == 0)]  # a CPU flushes float32's subnormals
    format = st.Format(dtype)
    got = jax.jit(lambda x: rounding.cast(rounding.saturate(x, format), format))(x)
    with np.errstate(over="ignore", invalid="ignore"):
        want = x.astype(dtype).astype(np.float32)
    overflowed = np.isfinite(x) & ~np.isfinite(want)
    assert overflowed.any()
    assert got.dtype == dtype
    assert_same_values(got, np.where(overflowed, np.copysign(format.largest, x), want))


@pytest.mark.parametrize("dtype", FNUZ)
@pytest.mark.parametrize("block_size", [None, 32])
def test_every_value_of_amds_formats_is_stored_as_it_is(dtype, block_size):
    values = every_value(dtype)
    x = np.pad(values[:, None], [(0, 0), (0, 31)], constant_values=np.nanmax(values)) * np.float32(2.0**-30)
    held = jax.jit(lambda x: st.as_scaled_array(x, dtype, block_size=block_size))(x)
    np.testing.assert_array_equal(np.asarray(held.data)[:, 0].view(np.uint8), np.arange(256))
    np.testing.assert_array_equal(st.asarray(held), x)


@pytest.mark.parametrize("dtype", [E4M3, E5M2, *FNUZ])
def test_every_code_decodes_as_in_ml_dtypes(dtype):
    assert_same_values(jax.jit(rounding.decode)(np.arange(256, dtype=np.uint8).view(dtype)), every_value(dtype))


@pytest.mark.parametrize(
    ("dtype", "info"), [(E4M3, gfloat_formats.format_info_mxfp8_e4m3), (E5M2, gfloat_formats.format_info_mxfp8_e5m2)]
)
def test_mx_blocks_agree_with_gfloat_given_their_scale(dtype, info):
    x = normal(0, 24, 32) * 2.0 ** np.linspace(-60, 60, 24, dtype=np.float32)[:, None] * np.exp(2 * normal(1, 24, 32))
    held = st.as_scaled_array(x, dtype, block_size=32)
    assert (held.scale.dtype, held.scale.shape) == (jnp.float8_e8m0fnu, (24, 1))
    for block, data, scale, got in zip(x, np.asarray(held.data), np.asarray(held.scale), np.asarray(held), strict=True):
        factor = float(scale[0])
        # The documented rule: the least power of two under which nothing clips.
        assert factor == 2.0 ** np.ceil(np.log2(np.abs(block).max().astype(np.float64) / info.etype.max))
        codes = list(gfloat.encode_block(info, factor, block.astype(np.float64) / factor))
        assert codes == [*scale.view(np.uint8), *data.view(np.uint8)]
        np.testing.assert_array_equal(got, list(gfloat.decode_block(info, codes)))


@pytest.mark.parametrize("dtype", NARROW)
def test_stochastic_rounding_is_unbiased_and_picks_a_neighbour(dtype):
    format, draws = st.Format(dtype), 1 << 16
    x = np.float32([1.0, 1.0001, 1.06, -1.3333, 200.7, 0.3 * max(format.smallest, 1e-30), -0.011])

    @jax.jit
    def rounded(step):
        bits = noise.noise_bits(noise.step_seed(step), (draws, len(x)))
        return rounding.cast(jnp.broadcast_to(x, bits.shape), format, bits)

    got = np.asarray(rounded(3)).astype(np.float64)
    grid = np.unique(every_value(dtype).astype(np.float64))
    below, above = grid[np.searchsorted(grid, x, "right") - 1], grid[np.searchsorted(grid, x)]
    assert np.all((got == below) | (got == above))
    standard_error = np.sqrt((x - below) * (above - x) / draws)
    assert np.all(np.abs(got.mean(0) - x) <= 4 * standard_error)
    assert_same_bits(rounded(3), rounded(3))
    assert np.any(np.asarray(rounded(4)) != np.asarray(rounded(3)))


def test_one_entrys_noise_is_uniform_and_uncorrelated_over_steps():
    steps = 1 << 14
    uniform = (
        np.asarray(jax.jit(jax.vmap(lambda i: noise.noise_bits(noise.step_seed(i), (8,))))(np.arange(steps))) / 2**32
    )
    assert np.abs(uniform.mean(0) - 0.5).max() < 4 / np.sqrt(12 * steps)
    correlations = np.corrcoef(np.hstack([uniform[1:], uniform[:-1]]).T) - np.eye(16)
    assert np.abs(correlations).max() < 4.5 / np.sqrt(steps)


def test_a_positive_second_moment_never_rounds_to_zero():
    x = np.float32([1.0, 1e-30, 0.0])
    data, _ = scaling.quantize(x, st.Format(E5M2, 32), seed=np.uint32(0), stay_positive=True)
    np.testing.assert_array_equal(np.asarray(data).astype(np.float32) > 0, [True, True, False])
