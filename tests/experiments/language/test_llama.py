import math

import jax
import numpy as np
import pytest
from flax import nnx

from scaled_training.experiments.errors import UserError
from scaled_training.experiments.tasks.language import attention
from scaled_training.experiments.tasks.language.data.examples import visible_until
from scaled_training.experiments.tasks.language.huggingface.architectures import read_architecture
from scaled_training.experiments.tasks.language.huggingface.pretrained import Pretrained
from scaled_training.experiments.tasks.language.loss import row_scores
from scaled_training.experiments.tasks.language.sampling import CachedLogits, sample

TOKENS = np.array([7, 200, 3, 3, 263, 41, 0, 99])


def load(model, **options):
    pretrained = Pretrained(model.write())
    graphdef, abstract = nnx.split(nnx.eval_shape(lambda: pretrained.architecture.build(rngs=nnx.Rngs(0), **options)))
    pretrained.check(abstract, "float32")
    return graphdef, pretrained.weights.load(abstract)


def assert_numpys_logits(model):
    logits = jax.jit(lambda graphdef, params: nnx.merge(graphdef, params)(TOKENS[None])[0])(*load(model))
    np.testing.assert_allclose(logits, model.logits(TOKENS), atol=1e-5)


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "rope_theta": 50}),
        ("qwen2", {"tie_word_embeddings": True, "sliding_window": 2, "use_sliding_window": False}),
    ],
)
def test_a_family_gives_numpys_logits(make_llama, tmp_path, family, fields):
    model = make_llama(tmp_path, family, **fields)
    model.tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(4, np.float32)
    assert_numpys_logits(model)


def test_qwen3_with_a_stretched_context_gives_numpys_logits(make_llama, tmp_path):
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 4096}
    model = make_llama(tmp_path, "qwen3", rope_parameters=yarn)
    # Pairs 1.3 and 2.8 would turn 32 times and once. Rounded outwards, that puts pair 2 halfway.
    model.frequencies, model.gain = model.frequencies * [1, 1, 0.625, 0.25], 1 + 0.1 * math.log(4)
    assert_numpys_logits(model)


LLAMA3 = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 1257}


@pytest.mark.parametrize(
    ("scaling", "factors", "gain"),
    [
        (None, [1, 1, 1, 1], 1),
        ({"type": "linear", "factor": 2.0}, [0.5] * 4, 1),
        ({"type": "dynamic", "factor": 2.0}, [1, 1, 1, 1], 1),
        # In 1,257 positions the pairs turn 200, 20, 2 and 0.2 times: the third is a third of the way from 1 to 4.
        (LLAMA3 | {"rope_type": "llama3"}, [1, 1, 1 / 3 + 1 / 12, 1 / 8], 1),
        ({"type": "yarn", "factor": 4, "attention_factor": 0.5}, [1, 1, 0.625, 0.25], 0.5),
        ({"type": "yarn", "factor": 4, "truncate": False, "mscale": 2, "mscale_all_dim": 2}, [1, 1, 0.6557, 0.25], 1),
    ],
)
def test_a_rotary_scaling_slows_the_right_pairs(llama, scaling, factors, gain):
    config = llama.config | {"rope_scaling": scaling, "max_position_embeddings": 4096}
    rotary = read_architecture(config, "config.json").rotary
    np.testing.assert_allclose(rotary.frequencies, llama.frequencies * factors, rtol=1e-3)
    assert rotary.gain == gain


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"rope_scaling": {"type": "longrope"}}, "scaling 'longrope'"),
        ({"rope_scaling": {"type": "default", "mrope_section": [1, 1, 2]}}, "sets mrope_section"),
        ({"rope_scaling": {"type": "linear"}}, "factor in rope_scaling .* is None"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "sets partial_rotary_factor"),
        ({"partial_rotary_factor": 0.5}, "sets partial_rotary_factor"),
        ({"rope_interleaved": True}, "sets rope_interleaved"),
        ({"use_sliding_window": True}, "sets use_sliding_window"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "has sliding_attention"),
        ({"quantization_config": {"quant_method": "awq"}}, "has a quantization_config"),
        ({"num_key_value_heads": 3}, "multiple of num_key_value_heads"),
        ({"tie_word_embeddings": "false"}, "must be true or false"),
        ({"tie_word_embeddings": True}, "but they differ"),
        ({"model_type": "qwen2"}, r"they lack layers\.0\.self_attn\.k_proj\.bias"),
        ({"num_hidden_layers": 1}, r"they also hold layers\.1\."),
        ({"intermediate_size": 8}, r"has shape \(16, 24\), but config.json implies \(16, 8\)"),
    ],
)
def test_a_config_that_would_give_other_logits_is_refused(llama, fields, message):
    llama.config |= fields
    with pytest.raises(UserError, match=message):
        load(llama)


@pytest.fixture(params=["llama", "deep_gpt2"])
def model(request):
    return request.getfixturevalue(request.param)


def test_the_cache_reads_each_token_once_until_the_window_slides(model):
    lengths = []

    def recording(read):
        def recorded(params, tokens, *rest):
            jax.debug.callback(lambda: lengths.append(len(tokens)), ordered=True)
            return read(params, tokens, *rest)

        return recorded

    cached = CachedLogits(*load(model), recording, vocab_size=260)

    def checked(window, position):
        logits = cached(window, position)
        np.testing.assert_allclose(logits, model.logits(window[: position + 1])[-1, :260], atol=1e-5)
        return logits

    sample(checked, [5, 6, 7], num_tokens=6, context_length=6, temperature=1, seed=0)
    jax.effects_barrier()
    assert lengths == [6, 1, 1, 1, 6, 6]


def test_documents_and_branches_that_share_a_row_are_scored_as_if_alone(model):
    """The second document steps back to its second position."""
    tokens, positions = np.array([*TOKENS, 5, 6]), np.array([0, 1, 2, 0, 1, 2, 3, 1, 2])
    weights = np.array([1, 2, 0, 3, 4, 5, 0, 6, 7], np.float32)
    row = {"tokens": tokens, "positions": positions, "ends": visible_until(positions), "weights": weights}
    batch = {name: array[None] for name, array in row.items()}
    scores = jax.jit(lambda graphdef, params: row_scores(nnx.merge(graphdef, params), batch))(*load(model))
    expected = model.losses(tokens[:3]) @ [1, 2] + model.losses(tokens[3:7]) @ [3, 4, 5]
    expected += model.losses(tokens[[3, 7, 8, 9]]) @ [0, 6, 7]
    assert scores["loss"].item() == pytest.approx(expected, rel=1e-5)


def packed_batch(length):
    positions = np.arange(length) % (length // 2)
    row = {"tokens": np.arange(length + 1) % 200, "positions": positions, "ends": visible_until(positions)}
    return {name: array[None] for name, array in row.items()}


def test_memory_is_linear_in_the_length(llama):
    llama.config["max_position_embeddings"] = 2**16
    graphdef, params = load(llama)
    gradient = jax.jit(jax.grad(lambda params, batch: row_scores(nnx.merge(graphdef, params), batch)["loss"].mean()))
    short, long = (gradient.lower(params, packed_batch(n)).compile().memory_analysis() for n in (2**14, 2**16))
    assert long.temp_size_in_bytes < 4.2 * short.temp_size_in_bytes
    assert long.temp_size_in_bytes < 0.7 * 2**32  # A whole mask alone would take 2**32.


@pytest.mark.parametrize("is_packed", [False, True])
def test_fused_attention_is_given_bfloat16_and_the_same_mask(is_packed, monkeypatch):
    """XLA's implementation stands in for cuDNN's, behind the same interface."""
    calls, fused_attention = [], jax.nn.dot_product_attention

    def stand_in(query, key, value, *rest, implementation=None, **options):
        if implementation:
            calls.append((implementation, str(query.dtype), query.shape[1]))
        return fused_attention(query, key, value, *rest, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    monkeypatch.setattr(attention, "_FUSED_CHUNK_QUERIES", 4)
    rng, batch = np.random.default_rng(0), packed_batch(14)
    query, key, value = (rng.normal(size=(1, 14, heads, 8)).astype(np.float32) for heads in (4, 2, 2))

    @jax.jit
    def both():
        ends = batch["ends"] if is_packed else None
        contexts = [attention.Context(batch["positions"], ends, is_fused=fused) for fused in (False, True)]
        return [attention.attend(query, key, value, context, None, None, 0.0)[0] for context in contexts]

    np.testing.assert_allclose(*both(), atol=0.03)
    assert calls == [("cudnn", "bfloat16", 6 if is_packed else 14)]


def test_the_loss_and_its_gradient_are_numpys_without_holding_all_logits(llama, monkeypatch):
    """Attention is in chunks too. The length of 61 divides into no number of them."""
    monkeypatch.setattr(attention, "_CHUNK_QUERIES", 16)
    rng = np.random.default_rng(1)
    llama.config["vocab_size"] = 4000
    for name in ("lm_head.weight", "model.embed_tokens.weight"):
        llama.tensors[name] = rng.normal(0, 0.2, (4000, 16)).astype(np.float32)
    rows = rng.integers(0, 4000, (16, 62))
    graphdef, params = load(llama, remat=True)
    loss = jax.value_and_grad(lambda params: row_scores(nnx.merge(graphdef, params), {"tokens": rows})["loss"].mean())
    compiled = jax.jit(loss).lower(params).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 0.6 * 16 * 61 * 4000 * 4

    value, grads = compiled(params)
    assert value == pytest.approx(llama.loss(rows), rel=1e-6)
    step = {name: 1e-5 * rng.normal(size=tensor.shape) for name, tensor in llama.tensors.items()}
    up, down = (llama.loss(rows, {k: x + sign * step[k] for k, x in llama.tensors.items()}) for sign in (1, -1))
    llama.tensors = step
    slopes = jax.tree.map(np.vdot, grads, load(llama, remat=True)[1])
    assert sum(jax.tree.leaves(slopes)) == pytest.approx((up - down) / 2, rel=1e-3)
