"""The loss of a model as its files hold it, in float32. Only one block's weights are in memory at a time."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ..data.corpus import Batch
from ..llama import LlamaArchitecture
from ..loss import context_of, scores_of_hidden_states
from ..model import Architecture
from .weights import Weights, key_of

_TOKENS_PER_PASS = 2**16  # The hidden states of this many are held while the blocks go by.


def stored_loss(architecture: Architecture | LlamaArchitecture, weights: Weights, rows: Iterator[Batch]) -> float:
    """The mean loss of batches of one row each."""
    model = nnx.eval_shape(lambda: architecture.build(rngs=nnx.Rngs(0)))
    graphdef = nnx.graphdef(model)
    blocks, rest = nnx.split_state(nnx.state(model), lambda path, _: path[0] == architecture.blocks_name, ...)
    block_graphdef, abstract_block = nnx.split(nnx.eval_shape(lambda: architecture.build_block(nnx.Rngs(0))))

    def read(abstract: nnx.State, *prefix: Any) -> nnx.State:
        def read_one(path: tuple[Any, ...], variable: nnx.Variable) -> nnx.Variable:
            tensor = weights.read(key_of([*prefix, *path]))
            return variable.replace(jnp.asarray(tensor.T if weights.is_transposed(path) else tensor, jnp.float32))

        return nnx.map_state(read_one, abstract)

    @jax.jit
    def embed(rest: nnx.State, row: Batch) -> jax.Array:
        return nnx.merge(graphdef, blocks, rest).embed(row["tokens"][:, :-1], context_of(row))

    @jax.jit
    def apply_block(block: nnx.State, hidden: jax.Array, row: Batch) -> jax.Array:
        return nnx.merge(block_graphdef, block)(hidden, context_of(row), None, None)[0]

    @jax.jit
    def score(rest: nnx.State, hidden: jax.Array, row: Batch) -> jax.Array:
        model = nnx.merge(graphdef, blocks, rest)
        return scores_of_hidden_states(model, model.final_norm(hidden), row)["loss"]

    rest, losses = read(rest), []
    with jax.default_matmul_precision("float32"):
        for first in rows:
            group = [first, *itertools.islice(rows, _TOKENS_PER_PASS // first["tokens"].size)]
            hidden = [embed(rest, row) for row in group]
            for index in range(architecture.num_layers):
                block = read(abstract_block, architecture.blocks_name, index)
                hidden = [apply_block(block, x, row) for x, row in zip(hidden, group, strict=True)]
            losses += [score(rest, x, row).item() for x, row in zip(hidden, group, strict=True)]
    return float(np.mean(losses))
