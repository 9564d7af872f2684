"""Inputs, models and comparisons that the library's tests share."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend.core import jaxprs_in_params

import scaled_training as st
from scaled_training.core.guard import is_key

E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2
PRESETS = st.Policy.presets()
# The others compute as `fp8` does.
COMPUTE_PRESETS = ("fp32", "bf16", "fp16", "fp8", "mxfp8", "fp8_blockwise", "mxfp4", "nvfp4", "int8")


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def scaled(tree, dtype=np.float16):
    """`ScaledArray`s built on the host: independent of the library's rounding, and with nothing to compile."""

    def convert(x):
        x = np.asarray(x)
        if x.dtype.kind != "f":
            return x
        largest = np.abs(x[np.isfinite(x)].astype(np.float64)).max(initial=0)
        scale = 2.0 ** np.clip(np.ceil(np.log2(largest or 1.0)) - 14, -126, 126)
        return st.ScaledArray((x.astype(np.float64) / scale).astype(dtype), np.float32(scale))

    return jax.tree.map(convert, tree)


def values(tree):
    """`st.asarray`, done on the host for per-tensor scales."""

    def convert(x):
        if isinstance(x, st.ScaledArray) and np.ndim(x.scale) == 0:
            return (np.asarray(x.data).astype(np.float64) * np.asarray(x.scale)).astype(np.float32)
        return np.asarray(x)

    return jax.tree.map(convert, tree, is_leaf=lambda x: isinstance(x, st.ScaledArray))


def run(fn, *args, policy="fp16", **options):
    """`fn` on scaled arguments, under `jit(autoscale(...))`."""
    args = scaled(args, np.float32 if policy == "fp32" else np.float16)
    return values(jax.jit(st.autoscale(fn, policy=policy, **options))(*args))


def worst_error(got, want):
    """The largest error in any leaf, relative to that leaf's largest entry. NaN if one isn't finite."""
    errors = [0.0]
    for a, b in zip(jax.tree.leaves(values(got)), jax.tree.leaves(values(want)), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if a.dtype.kind in "biu":
            np.testing.assert_array_equal(a, b)
        elif a.size:
            a, b = a.astype(np.complex128), b.astype(np.complex128)
            errors.append(np.abs(a - b).max() / (np.abs(b).max() or 1))
    return np.max(errors)


def l2_error(got, want):
    got, want = (np.concatenate([x.ravel() for x in jax.tree.leaves(values(tree))]) for tree in (got, want))
    return np.linalg.norm(got.astype(np.float64) - want) / np.linalg.norm(want.astype(np.float64))


def assert_same_bits(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        if is_key(a):
            assert a.dtype == b.dtype
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


def equations(jaxpr, *names):
    """The equations of a jaxpr and of those inside it; only the named primitives', if any are named."""
    for equation in jaxpr.eqns:
        if not names or equation.primitive.name in names:
            yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner, *names)


def operand_types(fn, *args):
    """The operands' type names, for each matmul and convolution of a function."""
    products = equations(jax.make_jaxpr(fn)(*args).jaxpr, "dot_general", "conv_general_dilated")
    return [tuple(operand.aval.dtype.name for operand in product.invars) for product in products]


def has_fp8_products(fn, *args):
    return any(name.startswith("float8") for names in operand_types(fn, *args) for name in names)


def random_variables(model, *inputs):
    """Variables for a linen model, with nothing to compile."""
    rng = np.random.default_rng(0)

    def draw(keys, leaf):
        if keys[-1].key in ("scale", "var"):
            return rng.uniform(0.5, 1.5, leaf.shape).astype(np.float32)
        fan_in = np.prod(leaf.shape[:-1]) if keys[-1].key == "kernel" else 4
        return (rng.standard_normal(leaf.shape) / np.sqrt(fan_in)).astype(np.float32)

    return jax.tree.map_with_path(draw, jax.eval_shape(model.init, jax.random.key(0), *inputs))


class MLP(nn.Module):
    width: int = 32

    @nn.compact
    def __call__(self, x):
        return nn.Dense(4, name="head")(nn.tanh(nn.Dense(self.width, name="hidden")(x)))


class Transformer(nn.Module):
    layers: int = 1
    width: int = 32

    @nn.compact
    def __call__(self, ids):
        x = nn.Embed(13, self.width)(ids) + nn.Embed(ids.shape[1], self.width)(jnp.arange(ids.shape[1]))
        for _ in range(self.layers):
            attention = nn.MultiHeadDotProductAttention(2, use_bias=False)
            x += attention(nn.LayerNorm()(x), mask=nn.make_causal_mask(ids))
            x += nn.Dense(self.width)(nn.gelu(nn.Dense(2 * self.width)(nn.LayerNorm()(x))))
        return nn.Dense(13)(nn.LayerNorm()(x))


TOKENS = np.random.default_rng(0).integers(0, 13, (4, 8), np.int32)


def classification(model, inputs):
    """A model's parameters, and its loss on fixed labels as a function of them and the inputs."""
    params = random_variables(model, inputs)["params"]
    logits = jax.eval_shape(model.apply, {"params": params}, inputs)
    labels = np.random.default_rng(1).integers(0, logits.shape[-1], logits.shape[:-1])

    def loss(params, inputs):
        return optax.softmax_cross_entropy_with_integer_labels(model.apply({"params": params}, inputs), labels).mean()

    return params, loss


def per_block(x, block):
    """Each entry's block's largest magnitude. The blocks divide the matrix."""
    blocks = np.abs(x).reshape(len(x) // block[0], block[0], -1, block[1]).max((1, 3))
    return np.kron(blocks, np.ones(block, np.float32))


def nvfp4(x, block):
    """A matrix as NVFP4 holds it, by ml_dtypes."""
    outer = np.abs(x).max() / np.float32(6 * 448)
    scale = (per_block(x, block) / 6 / outer).astype(E4M3).astype(np.float32) * outer
    return np.clip(x / scale, -6, 6).astype(jnp.float4_e2m1fn).astype(np.float32) * scale
