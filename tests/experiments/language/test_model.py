import jax
import numpy as np
import pytest
from flax import nnx

from scaled_training.experiments.tasks.language.model import GPT2, Architecture

ARCHITECTURE = Architecture(vocab_size=11, max_length=6, features=8, mlp_features=32, num_heads=2, num_layers=1)
TOKENS = np.array([[3, 1, 4, 1, 5, 9]])


def abstract_model(**options):
    return nnx.split(nnx.eval_shape(lambda: GPT2(ARCHITECTURE, rngs=nnx.Rngs(0), **options)))


@pytest.fixture(scope="module")
def params():
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda leaf: rng.normal(0, 0.3, leaf.shape).astype(np.float32), abstract_model()[1])


def test_remat_recomputes_the_block_and_gives_the_same_gradient_with_dropout(params):
    def gradient(remat):
        graphdef, _ = abstract_model(dropout_rate=0.2, remat=remat)
        traced = jax.jit(jax.grad(lambda p, key: nnx.merge(graphdef, p)(TOKENS, key).var())).trace(params, key)
        return traced.lower().compile()(params, key), str(traced.jaxpr).count("dot_general")

    key = jax.random.key(0, impl="rbg")  # Compiles faster than the default.
    (plain, plain_matmuls), (recomputed, recomputed_matmuls) = gradient(False), gradient(True)
    assert recomputed_matmuls > plain_matmuls
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), plain, recomputed)


def test_dropout_acts_only_with_a_key(params):
    def logits(rate):
        graphdef, _ = abstract_model(dropout_rate=rate)
        return jax.jit(lambda key: nnx.merge(graphdef, params)(TOKENS, key))

    dropping = logits(0.5)
    first, second = (dropping(jax.random.key(seed, impl="rbg")) for seed in (0, 1))
    np.testing.assert_array_equal(dropping(None), logits(0.0)(None))
    assert np.abs(first - second).max() > 0.01


def test_more_tokens_than_positions_are_refused(params):
    with pytest.raises(ValueError, match="7 tokens, but the model has 6 positions"):
        nnx.merge(abstract_model()[0], params)(np.zeros((1, 7), np.int32))
