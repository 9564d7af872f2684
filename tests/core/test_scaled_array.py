import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import scaled_training as st
from support import E4M3, E5M2, normal, scaled

FORMATS = [(dtype, block) for dtype in (jnp.float16, jnp.bfloat16, E4M3, E5M2) for block in (None, 32)]


@pytest.mark.parametrize(("dtype", "block_size"), FORMATS)
def test_each_format_holds_extreme_and_special_values(dtype, block_size):
    def stored(x):
        held = st.as_scaled_array(np.float32(x), dtype, block_size=block_size)
        assert held.data.dtype == dtype
        assert np.all(np.frexp(np.asarray(held.scale).astype(np.float64))[0] == 0.5)  # finite powers of two
        return np.asarray(held)

    x, precision = np.linspace(1, 2, 32), float(jnp.finfo(dtype).eps) / 2
    for magnitude in (1e-30, 1.0, 1e30):
        np.testing.assert_allclose(stored(x * magnitude), x * magnitude, rtol=precision * 1.001)
    np.testing.assert_array_equal(stored(0 * x), 0)
    np.testing.assert_allclose(stored([np.nan, *x[1:]]), [np.nan, *x[1:]], rtol=precision * 1.001)
    assert not np.isfinite(stored([np.inf, *x[1:]])[0])
    np.testing.assert_allclose(stored([np.inf, *x[1:]])[1:], x[1:], rtol=precision * 1.001)
    assert np.isfinite(stored(np.resize([465, 3e10], 32))).all()
    assert np.isfinite(stored(np.resize([1, np.finfo(np.float32).min], 32))).all()


@pytest.mark.parametrize("shape", [(3, 3, 1, 32), (7, 10), (2, 50257), (33,), (0, 5), (5, 0), ()])
def test_any_shape_stores_in_8_bits(shape):
    x = np.abs(normal(0, *shape)) + 1
    held = st.as_scaled_array(x, E4M3, block_size=32)
    assert (held.shape, held.data.nbytes) == (shape, x.size)
    if shape:
        assert held.scale.nbytes == np.prod(shape[:-1]) * -(-shape[-1] // 32)
    np.testing.assert_allclose(np.asarray(held), x, rtol=1 / 16)


def test_each_block_has_its_own_scale():
    x = np.float32([1e-20] * 32 + [1e20] * 3)
    np.testing.assert_allclose(np.asarray(st.as_scaled_array(x, E4M3, block_size=32)), x, rtol=1 / 16)


def test_it_behaves_like_an_array():
    plain = np.float32([[1, 2], [3, 4]]) * 2.0**40
    x = st.as_scaled_array(plain)
    assert (x.shape, x.ndim, x.dtype, len(x)) == ((2, 2), 2, np.float32, 2)
    for fn in (
        lambda a: a + a,
        lambda a: 2 - a,
        lambda a: plain / a,
        lambda a: a @ a,
        lambda a: -a[1],
        lambda a: a > 0,
    ):
        np.testing.assert_array_equal(fn(x), fn(plain))
    scalar = st.as_scaled_array(2.5)
    assert (float(scalar), scalar.item(), f"{scalar:.2f}", scalar.astype(jnp.int32)) == (2.5, 2.5, "2.50", 2)
    assert "float16" in repr(x) and "1.0995116e+12" in repr(x)


def test_other_leaves_pass_through():
    tree = {"count": np.int32(3), "key": jax.random.key(0), "name": "x", "mask": np.array([True])}
    for convert in (st.as_scaled_array, st.asarray, st.dynamic_rescale):
        assert all(convert(tree)[name] is leaf for name, leaf in tree.items())


def test_dynamic_rescale_measures_afresh():
    loose = st.ScaledArray(np.float16([2**-10, 2**-9]), np.float32(2**20))
    tight = st.dynamic_rescale(loose)
    np.testing.assert_array_equal(tight.data, [2**13, 2**14])
    np.testing.assert_array_equal(np.asarray(tight), [2**10, 2**11])


def test_bad_input_gets_the_cause_and_the_fix():
    with pytest.raises(ValueError, match="Use one of"):
        st.as_scaled_array(1.0, jnp.int8)
    with pytest.raises(ValueError, match="positive integer"):
        st.as_scaled_array(1.0, block_size=0)
    with pytest.raises(ValueError, match="asarray"):
        np.asarray(st.ScaledArray(scaled(normal(0, 4)).data, np.ones(3, np.float32)))
    with pytest.raises(AttributeError, match=r"'reshape'.*st\.autoscale"):
        st.as_scaled_array(np.ones(4, np.float32)).reshape(2, 2)


def test_importing_loads_nothing_of_the_driver():
    code = (
        "import sys, scaled_training; print({'matplotlib', 'tensorflow_datasets', 'ml_collections'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("number", [np.float32(2), jnp.float16(2), jnp.ones(3), 2.0])
def test_a_number_is_not_taken_for_a_type(number):
    with pytest.raises(ValueError, match=r"`dtype`.*measured"):
        st.as_scaled_array(1.0, number)


@pytest.mark.parametrize("scale", [3.0, -0.1, 0.0, 1e-15])
@pytest.mark.parametrize("product", [jnp.dot, lambda a, b: jnp.convolve(a, b[::-1], "valid")[0]])
def test_a_product_honours_a_scale_that_is_no_power_of_two(product, scale):
    x = st.ScaledArray(np.float16([1000, 2000]), np.float32(scale))
    np.testing.assert_allclose(jax.jit(st.autoscale(product))(x, x), 5e6 * scale**2, rtol=1e-3)
