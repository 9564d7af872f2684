"""`finetune_llama` from a checkpoint and a JSON-lines file to an exported model."""

import json
import random
import shutil
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest
from flax import nnx

import scaled_training as st
from scaled_training.experiments import UserError, load_config, load_params, train_and_evaluate
from scaled_training.experiments.tasks.language.huggingface.tokenizer import PretrainedTokenizer
from scaled_training.experiments.tasks.language.task import LanguageTask
from scaled_training.experiments.training.devices import Devices
from scaled_training.experiments.training.state import abstract_state, create_state
from scaled_training.experiments.workdir.tensors import describe

pytestmark = pytest.mark.usefixtures("no_plots")

END = 263
SMALL = {"sequence_length": 32, "batch_size": 4, "sample_temperature": 0.0, "sample_tokens": 0}


@pytest.fixture
def printed(command_line, capsys):
    def call(*argv):
        capsys.readouterr()
        status, output, errors = command_line(*argv)
        assert status == 0, errors
        return output

    return call


def finetune(model, dataset, **overrides):
    return load_config("finetune_llama", dataset=dataset, pretrained=model.write(), **(SMALL | overrides))


def ids(model, symbols):
    return [model.vocabulary[symbol] for symbol in symbols]


def chat(question):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": "ok"}]}


def reply_loss(model, questions, tensors=None):
    rows = [[*ids(model, f"u:{question}"), END, *ids(model, "Ċa:ok"), END] for question in questions]
    return np.mean([model.losses(np.array(row), tensors)[-3:] for row in rows])


def test_lora_in_fp8_learns_replies_and_leaves_the_base_alone(llama, lines_file, read_weights, printed, tmp_path):
    rng = random.Random(0)
    questions = [str(rng.randrange(10 ** rng.randrange(1, 9))) for _ in range(60)]
    llama.tensors["lm_head.weight"] *= 4  # It is frozen, and must be able to single out a token.
    options = {"lora_rank": 4, "lora_alpha": 8.0, "num_steps": 40, "learning_rate": 0.03, "export": "fp8"}
    config = finetune(llama, lines_file(map(chat, questions)), accumulation_steps=2, sharding="fsdp", **options)
    workdir = tmp_path / "run"
    summary = train_and_evaluate(config, workdir, devices=jax.devices()[:2])

    first = json.loads((workdir / "metrics.jsonl").read_text().splitlines()[0])
    assert first["test_loss"] == pytest.approx(reply_loss(llama, questions[-6:]), rel=0.03)
    written = {name: tensor.astype(np.float32) for name, tensor in read_weights(workdir / "model").items()}
    exported = {name: written[name] * written.get(f"{name}_scale", 1) for name in llama.tensors}
    # The questions are random digits, so a loss that counted them could not get this low.
    assert max(summary["test_loss"], reply_loss(llama, questions[-6:], exported)) < 0.2
    assert summary["exported_loss"] == pytest.approx(reply_loss(llama, questions[-6:], exported), rel=1e-3)
    assert len(read_weights(workdir / "adapter")) == 2 * 2 * 7
    assert (workdir / "adapter/tokenizer.json").read_bytes() == (llama.folder / "tokenizer.json").read_bytes()

    stored = load_params(workdir)["layers"]["mlp"]["up_proj"]["kernel"]
    original = np.stack([llama.tensors[f"model.layers.{layer}.mlp.up_proj.weight"].T for layer in (0, 1)])
    scale = 2 ** np.ceil(np.log2(np.abs(original).max() / 448))
    np.testing.assert_array_equal(stored, (original / scale).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * scale)

    np.testing.assert_allclose(
        load_params(workdir)["lm_head"]["embedding"], llama.tensors["lm_head.weight"], rtol=2**-11
    )

    shutil.rmtree(llama.folder)
    (tmp_path / "data.jsonl").unlink()
    assert printed("--workdir", workdir, "--predict", "31415", "--config.batch_size=8") == "ok\n"


def test_a_float32_lora_run_is_scored_and_continued_as_numpy_does(llama, lines_file, read_weights, printed, tmp_path):
    llama.start_with("!", 0)
    documents = [str(7**power) for power in range(1, 21)]
    dataset = lines_file([{"body": document} for document in documents])
    options = {"policy": "none", "lora_rank": 2, "num_steps": 3, "learning_rate": 0.01, "sample_tokens": 5}
    workdir = tmp_path / "run"
    summary = train_and_evaluate(finetune(llama, dataset, text_field="body", **options), workdir)
    exported = read_weights(workdir / "model")

    def loss(documents, tensors):
        rows = [np.array([0, *ids(llama, document), END]) for document in documents]
        return np.concatenate([llama.losses(row, tensors) for row in rows]).mean()

    assert summary["test_loss"] == pytest.approx(loss(documents[-2:], exported), rel=1e-5)
    assert summary["exported_loss"] == pytest.approx(summary["test_loss"], rel=1e-5)
    assert summary["test_loss"] < loss(documents[-2:], llama.tensors) - 0.1
    np.testing.assert_array_equal(load_params(workdir)["norm"]["scale"], llama.tensors["model.norm.weight"])

    scores = json.loads(printed("--workdir", workdir, "--evaluate", dataset))
    assert scores["test_loss"] == pytest.approx(loss(documents, exported), rel=1e-5)

    tokens = [0, *ids(llama, "49")]
    for _ in range(5):
        tokens.append(llama.logits(np.array(tokens), exported)[-1].argmax())
    expected = PretrainedTokenizer(llama.folder).decode(tokens[1:])
    assert printed("--workdir", workdir, "--predict", "49") == f"{expected}\n"


def test_the_state_is_narrow_and_sharded_before_the_next_tensor_is_read(llama, text_file, monkeypatch):
    config = finetune(llama, text_file, sharding="fsdp")
    task, devices = LanguageTask(config), Devices(config, jax.devices()[:2])
    read, earlier, wide = task.pretrained.weights.read, {id(x): x for x in jax.live_arrays()}, []

    def watched(key):
        wide.append(sum(x.size for x in jax.live_arrays() if x.dtype == np.float32 and id(x) not in earlier))
        return read(key)

    monkeypatch.setattr(task.pretrained.weights, "read", watched)
    expected = abstract_state(task, devices).arrays()
    assert not wide
    state = create_state(task, devices)
    assert max(wide) < 100  # the norms' gains, and the scales
    kernel = nnx.to_pure_dict(state.train.params)["layers"]["mlp"]["up_proj"]["kernel"]
    assert (kernel.data.dtype, kernel.data.addressable_data(0).shape) == (np.float16, (1, 16, 24))
    for got, want in zip(*map(jax.tree.leaves, (state.arrays(), expected)), strict=True):
        assert (got.shape, got.dtype, got.sharding) == (want.shape, want.dtype, want.sharding)


def test_under_auto_adapters_and_their_base_are_stored_alike_on_every_chip(llama, text_file):
    stored = []
    for policy in ("fp8", *map(st.Policy.auto, ("A100", "cpu"))):
        config = finetune(llama, text_file, lora_rank=2, policy=policy)
        stored.append(describe(abstract_state(LanguageTask(config), Devices(config)).arrays()))
    assert stored[1:] == [stored[0]] * 2


def test_adapters_get_the_usual_rate():
    assert [load_config("finetune_llama", lora_rank=rank).learning_rate for rank in (0, 8)] == [1e-4, 1e-4]


@pytest.mark.parametrize("row", ["like others", "zero", "the mean"])
def test_lora_is_refused_where_the_head_never_learned_the_end_token(llama, lines_file, row):
    head = llama.tensors["lm_head.weight"]
    head[END] = {"like others": head[END - 1] + 1e-3, "zero": 0, "the mean": head.mean(axis=0)}[row]
    dataset = lines_file([chat("1")] * 2)
    with pytest.raises(UserError, match=r"never trained to write <\|endoftext\|>.*lora_rank=0"):
        LanguageTask(finetune(llama, dataset, lora_rank=2))
    assert LanguageTask(finetune(llama, dataset)).total_steps == 1


def test_stacked_norms_and_biases_do_not_decay(make_llama, text_file, tmp_path):
    task = LanguageTask(finetune(make_llama(tmp_path, "qwen2"), text_file))
    ones, zeros = (jax.tree.map(lambda x, c=c: np.full(x.shape, c, x.dtype), task.abstract_params) for c in (1, 0))
    tx = task.optimizer()
    updates, _ = jax.jit(lambda zeros, ones: tx.update(zeros, tx.init(ones), ones))(zeros, ones)
    decayed = {(path[-1], bool(np.any(x.get_value()))) for path, x in nnx.to_flat_state(updates)}
    assert decayed == {("kernel", True), ("embedding", True), ("scale", False), ("bias", False)}


@pytest.mark.parametrize(
    ("name", "records", "overrides", "message"),
    [
        ("llama", [chat("1")] * 2, {"export": "int8"}, "Unknown export 'int8'"),
        ("llama", [chat("1")] * 2, {"lora_rank": -1}, "lora_rank is -1"),
        ("llama", [chat("1")] * 2, {"lora_rank": 2, "init_from": "."}, "same pretrained, lora_rank"),
        ("llama", [chat("1")], {}, "has one example"),
        ("llama", [chat("1")] * 2, {"num_steps": 5, "num_epochs": 2}, "Set only one"),
        ("gpt2", [{"text": "a"}, chat("1")], {}, "line 2: Conversations need a chat template"),
        ("gpt2", [{"text": "a"}] * 2, {"export": "fp8"}, "GPT-2 has none"),
    ],
)
def test_what_would_fail_later_is_refused_before_training(
    request, name, records, overrides, message, lines_file, tmp_path
):
    config = finetune(request.getfixturevalue(name), lines_file(records), sequence_length=16, **overrides)
    with pytest.raises(UserError, match=message):
        train_and_evaluate(config, tmp_path / "run")
    assert not (tmp_path / "run/config.json").exists()


def test_a_run_never_exports_over_its_pretrained_model(make_llama, text_file, tmp_path):
    with pytest.raises(UserError, match="would overwrite model/"):
        train_and_evaluate(finetune(make_llama(tmp_path / "model"), text_file), tmp_path)


def test_a_character_model_reads_documents_and_not_their_json(lines_file):
    config = load_config("shakespeare", dataset=lines_file([{"text": "ab"}, {"text": "c"}]), batch_size=1)
    task = LanguageTask(config)
    assert task.tokenizer.characters == "\nabc"
    assert task.train_batch(0)["tokens"][0, :3].tolist() == [1, 2, 0]


def test_the_best_checkpoint_is_kept_and_exported_on_request(llama, lines_file, read_weights, capsys, tmp_path):
    """It trains on the held-out reply's letters in another order, so the loss falls and then rises."""
    dataset = lines_file([{"question": "1", "answer": "ko"}] * 8)
    validation = lines_file([chat("1")], "validation.jsonl")
    options = {"policy": "none", "learning_rate": 0.05, "num_epochs": 60, "keep_checkpoints": 1, "weight_decay": 0.0}
    workdir = tmp_path / "run"

    def run(**overrides):
        config = finetune(llama, dataset, validation_dataset=validation, **options, **overrides)
        summary = train_and_evaluate(config, workdir, devices=jax.devices()[:1])
        assert summary["exported_loss"] == pytest.approx(reply_loss(llama, "1", read_weights(workdir / "model")), 1e-4)
        return summary

    summary = run(export_checkpoint="best")
    rows = [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]
    assert [row["epoch"] for row in rows] == pytest.approx([row["step"] * 4 / 3 for row in rows])
    best = min((row for row in rows if "test_loss" in row), key=lambda row: row["test_loss"])
    assert 0 < best["step"] == summary["best_step"] < summary["steps"] == 45
    assert summary["exported_loss"] == pytest.approx(best["test_loss"], rel=1e-4)
    assert {path.name for path in (workdir / "checkpoints").iterdir()} == {str(best["step"]), "45"}
    assert summary["test_loss"] > summary["initial_test_loss"]
    assert "ended worse than it began" in capsys.readouterr().out
    assert run()["exported_loss"] == pytest.approx(summary["test_loss"], rel=1e-4)


def test_a_workdir_of_the_last_release_resumes_exports_and_predicts(read_weights, printed, tmp_path, monkeypatch):
    """The archive has a LoRA run with that release's defaults, stopped at step 90, and where that release took it.

    Its data has documents, conversations that are cut, and a template that rewrites turns. Never rewrite it.
    """
    shutil.unpack_archive(Path(__file__).with_name("fine_tuning_1.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)
    fields = {"pretrained": "base", "dataset": "chats.jsonl", "lora_rank": 2, "policy": "none", "sample_tokens": 4}
    config = load_config("finetune_llama", **fields)
    summary = train_and_evaluate(config, "run", devices=jax.devices()[:1])
    expected = json.loads(Path("finished/summary.json").read_text())
    assert (summary["steps"], summary["test_loss"]) == (100, pytest.approx(expected["test_loss"], rel=1e-5))
    exported = read_weights(Path("run/model"))
    for name, tensor in read_weights(Path("finished/model")).items():
        np.testing.assert_allclose(exported[name], tensor, atol=2e-5)
    assert Path("run/sample.txt").read_bytes() == Path("finished/sample.txt").read_bytes()
    assert train_and_evaluate(config, "run", devices=jax.devices()[:1]) == summary

    question, _, reply = Path("finished/sample.txt").read_text(encoding="utf-8").partition("<|endoftext|>a:")
    assert (
        printed("--workdir", "run", "--predict", question.removeprefix("u:"), "--config.batch_size=4") == f"{reply}\n"
    )
