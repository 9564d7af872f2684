import json

import jax
import ml_dtypes
import numpy as np
import pytest
from flax import nnx

import scaled_training as st
from scaled_training.experiments.tasks.language.decoder import Adapters
from scaled_training.experiments.tasks.language.huggingface import export
from scaled_training.experiments.tasks.language.huggingface.pretrained import Pretrained

ADAPTERS = Adapters(rank=2, alpha=6.0)
TOKENS = np.array([7, 200, 3, 3, 263, 41, 0, 99])


def load(name, adapters=None):
    pretrained = Pretrained(name)
    model = nnx.eval_shape(lambda: pretrained.architecture.build(adapters=adapters, rngs=nnx.Rngs(0)))
    rng = np.random.default_rng(0)
    factors = jax.tree.map(lambda x: rng.normal(0, 0.2, x.shape).astype(x.dtype), nnx.state(model, nnx.LoRAParam))
    return pretrained, nnx.graphdef(model), nnx.merge_state(pretrained.weights.load(nnx.state(model)), factors)


def test_each_format_holds_the_nearest_values(llama, read_weights, tmp_path, monkeypatch):
    llama.tensors["model.layers.1.mlp.up_proj.weight"][3] = 0
    pretrained, _, params = load(llama.write())
    out = tmp_path / "out"

    with monkeypatch.context() as patch:
        patch.setattr(export, "SHARD_BYTES", 20_000)
        pretrained.export(params, out, "float32")
    assert len(list(out.glob("model-0000?-of-0000?.safetensors"))) > 2
    jax.tree.map(np.testing.assert_array_equal, load(str(out))[2], params)

    pretrained.export(params, out := tmp_path / "bfloat16", "bfloat16")
    assert sorted(path.name for path in out.glob("*safetensors*")) == ["model.safetensors"]
    assert (out / "model.safetensors").stat().st_mode == (out / "config.json").stat().st_mode
    rounded = {name: tensor.astype(ml_dtypes.bfloat16).tobytes() for name, tensor in llama.tensors.items()}
    assert {name: tensor.tobytes() for name, tensor in read_weights(out).items()} == rounded
    assert json.loads((out / "config.json").read_text()) == llama.config | {"torch_dtype": "bfloat16"}

    pretrained.export(params, out := tmp_path / "fp8", "fp8")
    written = read_weights(out)
    for name, tensor in llama.tensors.items():
        data = written.pop(name)
        if "_proj" not in name:
            assert data.tobytes() == rounded[name]
            continue
        scale = written.pop(f"{name}_scale").astype(np.float32)
        assert (data.dtype, scale.shape) == (ml_dtypes.float8_e4m3fn, (len(tensor), 1))
        np.testing.assert_array_equal(np.abs(data.astype(np.float32)).max(1), 448 * tensor.any(1))
        np.testing.assert_allclose(data.astype(np.float32) * scale, tensor, rtol=2**-4, atol=2e-6)
    assert not written
    quantization = json.loads((out / "config.json").read_text())["quantization_config"]
    assert (quantization["quant_method"], quantization["ignore"]) == ("compressed-tensors", ["lm_head"])


@pytest.mark.parametrize(("name", "targets"), [("llama", 7), ("gpt2", 3)])
def test_the_merged_model_is_the_original_with_the_adapter(request, name, targets, read_weights, tmp_path):
    model = request.getfixturevalue(name)
    pretrained, graphdef, params = load(model.write(), ADAPTERS)
    logits = jax.jit(lambda params: nnx.merge(graphdef, params)(TOKENS[None])[0])(params)
    factors, base = nnx.split_state(params, nnx.LoRAParam, ...)
    stored = nnx.merge_state(factors, jax.jit(lambda base: st.as_scaled_array(base, "bfloat16"))(base))
    pretrained.export(stored, tmp_path / "model", "float32", ADAPTERS)
    pretrained.export_adapter(stored, tmp_path / "adapter", ADAPTERS)

    merged, adapter = read_weights(tmp_path / "model"), read_weights(tmp_path / "adapter")
    config = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    np.testing.assert_allclose(model.logits(TOKENS, merged), logits, atol=2e-5)
    assert (len(config["target_modules"]), config["base_model_name_or_path"]) == (targets, str(model.folder))
    for key, tensor in model.tensors.items():
        *_, module, kind = key.split(".")
        if module in config["target_modules"] and kind == "weight":
            a, b = (adapter.pop(f"base_model.model.{key[:-6]}lora_{letter}.weight") for letter in "AB")
            change = config["lora_alpha"] / config["r"] * b @ a
            tensor = tensor + (change.T if config["fan_in_fan_out"] else change)
        np.testing.assert_allclose(merged[key], tensor, atol=1e-6)
    assert not adapter


def test_adapters_that_were_fitted_to_a_four_bit_base_are_exported_with_it(llama, read_weights, tmp_path):
    pretrained, graphdef, params = load(llama.write(), ADAPTERS)
    factors, base = nnx.split_state(params, nnx.LoRAParam, ...)
    narrow = jax.jit(lambda base: st.as_scaled_array(base, st.Policy.of("nvfp4").operands))(base)
    stored = nnx.merge_state(factors, narrow)
    logits = jax.jit(lambda params: nnx.merge(graphdef, st.asarray(params))(TOKENS[None])[0])(stored)
    pretrained.export(stored, tmp_path / "model", "float32", ADAPTERS)
    pretrained.export_adapter(stored, tmp_path / "adapter", ADAPTERS)

    np.testing.assert_allclose(llama.logits(TOKENS, read_weights(tmp_path / "model")), logits, atol=2e-5)
    config = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    its_base = read_weights(tmp_path / config["base_model_name_or_path"])["lm_head.weight"].astype(np.float32)
    np.testing.assert_allclose(its_base, st.asarray(narrow["lm_head"]["embedding"].get_value()), rtol=2**-8)
    assert np.abs(its_base - llama.tensors["lm_head.weight"]).max() > 0.03


@pytest.mark.parametrize("generation", [None, {"eos_token_id": 7, "top_k": 3}])
def test_an_export_stops_at_every_token_that_ends_a_turn(llama, generation, tmp_path):
    llama.added = [("<end>", True)]
    llama.settings["chat_template"] = "{% for m in messages %}{{ m.content }} <end>{% endfor %}"
    llama.write()
    if generation:
        (llama.folder / "generation_config.json").write_text(json.dumps(generation))
    pretrained, _, params = load(str(llama.folder))
    pretrained.export(params, tmp_path / "model")
    expected = {"eos_token_id": [263, 7, 264], "top_k": 3} if generation else {"eos_token_id": [263, 264]}
    assert json.loads((tmp_path / "model/generation_config.json").read_text()) == expected
