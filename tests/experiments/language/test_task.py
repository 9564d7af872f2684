import json
import math
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

from scaled_training.experiments import UserError, load_config, load_params, train_and_evaluate
from scaled_training.experiments.tasks.language.optimizer import learning_rate_schedule
from scaled_training.experiments.tasks.language.task import LanguageTask

pytestmark = pytest.mark.usefixtures("no_plots")

SMALL = {"sequence_length": 16, "batch_size": 8, "report": False}


def characters(text_file, **overrides):
    model = {"features": 16, "num_heads": 2, "num_layers": 1}
    return load_config("shakespeare", dataset=text_file, **(SMALL | model | overrides))


def finetune(gpt2, text_file, **overrides):
    return load_config("finetune_gpt2", dataset=text_file, pretrained=gpt2.write(), **(SMALL | overrides))


def run(config, workdir):
    summary = train_and_evaluate(config, workdir, devices=jax.devices()[:1])
    return summary, [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]


def validation_rows(config):
    """Each without its padding."""
    batches = LanguageTask(config).eval_batches(1)
    return [batch["tokens"][0, : 1 + np.count_nonzero(batch["weights"])] for batch in batches]


def test_a_character_model_learns_to_write_the_text(text_file, tmp_path):
    options = {"num_steps": 200, "learning_rate": 0.02, "accumulation_steps": 2}
    config = characters(text_file, policy="none", sample_prompt="the hen m", sample_temperature=0.0, **options)
    summary, metrics = run(config, tmp_path / "run")

    alphabet = json.loads((tmp_path / "run/vocabulary.json").read_text())["characters"]
    assert alphabet == "\n .acdeghmnort"
    assert metrics[0]["test_loss"] == pytest.approx(math.log(len(alphabet)), abs=0.1)
    # Two choices among four animals in a line of 21 characters: no honest model does better.
    assert 2 * math.log(4) / 21 < summary["test_loss"] < 0.4
    assert summary["test_perplexity"] == pytest.approx(math.exp(summary["test_loss"]))
    assert metrics[-1]["tokens_per_second"] > 0
    sample = (tmp_path / "run/sample.txt").read_text()
    assert sample.startswith("the hen met the ")
    assert len(sample) == len("the hen m") + config.sample_tokens


def test_fine_tuning_in_fp8_exports_the_model_that_it_evaluated(gpt2, text_file, tmp_path):
    config = finetune(gpt2, text_file, num_steps=30, learning_rate=0.01, sample_prompt="the cat", sample_tokens=1)
    summary, metrics = run(config, tmp_path / "run")

    exported = safetensors.numpy.load_file(tmp_path / "run/model/model.safetensors")
    rows = validation_rows(config)
    assert summary["policy"] == "fp8"
    assert metrics[0]["test_loss"] == pytest.approx(gpt2.loss(rows), abs=0.05)
    assert summary["test_loss"] == pytest.approx(gpt2.loss(rows, exported), abs=0.05)
    assert summary["exported_loss"] == pytest.approx(gpt2.loss(rows, exported), rel=1e-5)
    assert summary["test_loss"] < metrics[0]["test_loss"] - 2
    stored = load_params(tmp_path / "run")["wte"]["embedding"]
    np.testing.assert_array_equal(exported["transformer.wte.weight"], stored, strict=True)
    assert (tmp_path / "run/sample.txt").read_text(encoding="utf-8").startswith("the cat")


@pytest.mark.parametrize(("policy", "tolerance"), [("none", 1e-5), ("fp16", 0.002), ("mxfp8", 0.05)])
def test_no_steps_gives_the_loaded_models_loss(gpt2, text_file, tmp_path, policy, tolerance):
    config = finetune(gpt2, text_file, policy=policy, num_steps=0, sample_tokens=0)
    summary, _ = run(config, tmp_path / "run")
    assert summary["test_loss"] == pytest.approx(gpt2.loss(validation_rows(config)), abs=tolerance)


def test_two_texts_that_differ_in_their_last_partial_row_are_scored_in_full(gpt2, tmp_path):
    config = finetune(gpt2, "unread")
    for text in ("0123456789" * 2, "0123456789" * 2 + "7"):
        (tmp_path / "scored.txt").write_text(text)
        task = LanguageTask.for_finished_run(config, tmp_path, str(tmp_path / "scored.txt"))
        (batch,) = task.eval_batches(2)
        assert task.tokenizer.decode(batch["tokens"][:, 1:][batch["weights"] > 0].tolist()) == text[1:]


@pytest.mark.parametrize("source", ["first", "first/checkpoints/10"])
def test_init_from_keeps_the_other_runs_character_ids(text_file, tmp_path, source):
    (tmp_path / "first/checkpoints/10").mkdir(parents=True)
    first = LanguageTask(characters(text_file))
    first.start(tmp_path / "first")
    other = tmp_path / "other.txt"
    config = characters(str(other), init_from=str(tmp_path / source))

    other.write_text("ten" * 100)
    assert LanguageTask(config).prompt[:3].tolist() == first.tokenizer.encode("ten").tolist() == [13, 6, 10]
    other.write_text("zen" * 100)
    with pytest.raises(UserError, match="lacks the characters 'z'"):
        LanguageTask(config)


def test_the_learning_rate_warms_up_and_then_follows_a_cosine():
    config = load_config("shakespeare", learning_rate=1.0)
    steps = np.array([0, 2, 4, 13, 22, 40, 99])
    expected = [0.2, 0.6, 1, 0.55 + 0.45 * math.cos(math.pi / 4), 0.55, 0.1, 0.1]
    np.testing.assert_allclose(jax.jit(learning_rate_schedule(config, 40))(steps), expected, rtol=1e-6)
    config.schedule_steps = 40
    np.testing.assert_allclose(jax.jit(learning_rate_schedule(config, 7))(steps), expected, rtol=1e-6)


def test_the_optimizer_clips_gradients_and_decays_only_matrices(text_file):
    tx = LanguageTask(characters(text_file, learning_rate=1.0, warmup_fraction=0.0)).optimizer()
    params = {"bias": np.ones(1, np.float32), "kernel": np.ones((1, 1), np.float32), "steep": np.ones(1, np.float32)}
    grads = {"bias": params["bias"] * 0, "kernel": params["kernel"] * 0, "steep": params["steep"] * 300}
    updates, state = jax.jit(lambda: tx.update(grads, tx.init(params), params))()
    assert (updates["bias"].item(), updates["kernel"].item()) == pytest.approx((0, -0.1))
    assert state[1][0].mu["steep"].item() == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"num_steps": -1}, "num_steps is -1"),
        ({"dropout_rate": 1.0}, "dropout_rate is 1.0"),
        ({"validation_fraction": 0.0}, "validation_fraction is 0.0"),
        ({"num_heads": 3}, "multiple of num_heads"),
        ({"text_encoding": "klingon"}, "'klingon' is unknown"),
        ({"sample_prompt": "ZOO"}, "sample_prompt: .* 'OZ'"),
        ({"sequence_length": 4000}, "training part has 3780 tokens"),
        ({"prompt_field": "q"}, "Set text_field"),
    ],
)
def test_a_bad_value_is_refused_before_training(text_file, tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        run(characters(text_file, **overrides), tmp_path / "run")
    assert not (tmp_path / "run/config.json").exists()


def test_text_that_a_pretrained_model_has_no_embeddings_for_is_refused(gpt2, text_file):
    with pytest.raises(UserError, match="only 16 positions"):
        LanguageTask(finetune(gpt2, text_file, sequence_length=17))
    gpt2.config["vocab_size"] -= 1
    gpt2.tensors["transformer.wte.weight"] = gpt2.tensors["transformer.wte.weight"][:-1]
    Path(text_file).write_text("the cat<|endoftext|>" * 100)
    with pytest.raises(UserError, match="gave the id 263, but the model has only 263"):
        LanguageTask(finetune(gpt2, text_file))


def test_only_pretrained_models_need_the_extra(gpt2, text_file, lines_file, monkeypatch):
    for name in [name for name in sys.modules if ".language.huggingface" in name]:
        monkeypatch.delitem(sys.modules, name)
    for name in ("transformers", "datasets"):
        monkeypatch.setitem(sys.modules, name, None)
    assert LanguageTask(characters(text_file)).tokenizer.vocab_size == 14
    assert LanguageTask(characters(lines_file([{"text": "ab"}] * 2))).tokenizer.vocab_size == 3
    with pytest.raises(UserError, match=r"need transformers\S*: pip install 'scaled-training\[language\]'"):
        LanguageTask(finetune(gpt2, text_file))
