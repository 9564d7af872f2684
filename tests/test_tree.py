import jax
import numpy as np
import pytest

import scaled_training as st
from support import E4M3, normal, scaled, values

PLAIN = {"kernel": 1e-6 * normal(0, 4, 40), "bias": 1e-6 * normal(1, 40)}


@pytest.mark.parametrize("transform", [lambda fn: fn, jax.jit, st.autoscale])
def test_they_work_on_true_values(transform):
    def fn(tree, other):
        return st.tree.map(lambda a, b: 3 * a - b, tree, other), st.tree.leaves(tree), st.tree.norm(tree)

    true = values(scaled(PLAIN))
    mapped, leaves, norm = values(transform(fn)(scaled(PLAIN), PLAIN))
    for name, leaf in zip(sorted(PLAIN), leaves, strict=True):
        np.testing.assert_allclose(mapped[name], 3 * true[name] - PLAIN[name], rtol=2e-3)
        np.testing.assert_array_equal(leaf, true[name])
    assert norm == pytest.approx(np.linalg.norm(np.concatenate([x.ravel() for x in true.values()])), rel=1e-5)


def test_block_scales_are_no_leaves():
    tree = st.as_scaled_array({"moment": np.full((2, 64), 2.0**-20, np.float32)}, E4M3, block_size=32)
    assert [leaf.shape for leaf in st.tree.leaves(tree)] == [(2, 64)]
    assert st.tree.norm(tree, ord=1) == 2.0**-13
