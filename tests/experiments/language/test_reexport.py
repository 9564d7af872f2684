"""A fine-tune's own files and inputs under the workdir's rules, from a LoRA run that the last release finished."""

import json
import shutil
from pathlib import Path
from unittest import mock

import huggingface_hub
import jax
import ml_dtypes
import numpy as np
import pytest

from scaled_training.experiments import UserError, load_config, train_and_evaluate
from scaled_training.experiments.tasks.language.huggingface import export
from scaled_training.experiments.tasks.language.task import LanguageTask
from scaled_training.experiments.training.steps import Steps
from scaled_training.experiments.workdir import saved_run

pytestmark = pytest.mark.usefixtures("no_plots")

FIELDS = {"dataset": "text.txt", "pretrained": "base", "policy": "none", "lora_rank": 2, "learning_rate": 0.01}
SIZES = {"num_steps": 2, "sequence_length": 16, "sample_tokens": 4}


@pytest.fixture(autouse=True)
def unpacked(tmp_path, monkeypatch):
    for name in ("format_1.zip", "format_1_exports.zip"):
        shutil.unpack_archive(Path(__file__).parents[1] / name, tmp_path)
    monkeypatch.chdir(tmp_path)


def run(workdir="lora", **overrides):
    config = load_config("finetune_llama", **FIELDS | SIZES | overrides)
    return train_and_evaluate(config, workdir, devices=jax.devices()[:1])


@pytest.mark.parametrize("name", ["sample.txt", "model/chat_template.jinja", "adapter/adapter_model.safetensors"])
def test_a_users_data_or_model_is_not_written_over(tiny, name):
    mine = Path("new", name)
    mine.parent.mkdir(parents=True)
    shutil.copy("text.txt", mine)
    with pytest.raises(UserError, match=f"{mine} is not the run's own"):
        run("new", dataset=str(mine))
    assert tiny.contents(Path("new")) == {mine: Path("text.txt").read_bytes()}


def test_an_export_is_whole_and_of_the_runs_own_base_without_its_data(tiny, make_llama, read_weights, monkeypatch):
    Path("text.txt").unlink()
    sample = Path("lora/sample.txt").read_bytes()
    monkeypatch.setattr(export, "SHARD_BYTES", 10_000)
    run(export="fp8")
    weights = read_weights(Path("lora/model"))
    assert weights["model.layers.0.mlp.up_proj.weight"].dtype == ml_dtypes.float8_e4m3fn
    assert "quantization_config" in json.loads(Path("lora/model/config.json").read_text())
    assert not Path("lora/model/model.safetensors").exists()  # It would win over the shards.
    assert Path("lora/sample.txt").read_bytes() == sample

    before = tiny.contents(Path("lora"))
    with pytest.raises(UserError, match=r"text\.txt"):
        run(export="fp8", text_field="other")
    other = make_llama(Path("base"), tie_word_embeddings=True)
    other.tensors["model.norm.weight"][0] += 1
    other.write()
    for format in ("fp8", "bfloat16"):
        with pytest.raises(UserError, match=r"(?s)whose base model changed.*pretrained=base.*workdir\.$"):
            run(export=format)
    assert tiny.contents(Path("lora")) == before
    Path("text.txt").write_text("the cat" * 500)
    with pytest.raises(UserError, match=r"base model .* has changed since the run in init_from"):
        run("new", init_from="lora")


def test_predicting_from_a_bucket_needs_no_exported_weights(monkeypatch):
    monkeypatch.setattr(saved_run, "in_bucket", lambda _: True)
    config = load_config("finetune_llama", **FIELDS | SIZES)
    shutil.rmtree("base")
    with saved_run.local_view(Path("lora"), LanguageTask.needed_files) as local:
        task = LanguageTask.for_finished_run(config, local, None)
        assert not list(local.rglob("*.safetensors"))
    assert task.init_lazily(jax.random.key(0))[0].keys() == task.abstract_params.keys()


@pytest.fixture
def scored(monkeypatch):
    """Runs that take no step and compile nothing, for what a workdir knows of its config and its inputs."""
    monkeypatch.setattr(Steps, "evaluate", lambda self, state: {"test_loss": 1.0})
    monkeypatch.setattr(LanguageTask, "finish", lambda self, params, variables, workdir: {})
    return lambda **overrides: run(**{"workdir": "new", "num_steps": 0, "lora_rank": 0} | overrides)


@pytest.mark.parametrize("change", [{"share_history": True}, {"sequence_length": None}])
def test_only_an_earlier_releases_run_gets_its_defaults_back(scored, change):
    scored(share_history=False)
    with pytest.raises(UserError, match=f"(?s)another config.*{next(iter(change))}"):
        scored(**{"share_history": False} | change)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("learning_rate", 1e-4, "learning_rate: 0.001 there, 0.0001 now"),
        ("share_history", True, "share_history: None there, True now"),
        ("num_epochs", 1.0, "can only get longer"),
    ],
)
def test_an_earlier_default_does_not_replace_what_was_typed(command_line, tmp_path, name, value, message):
    """Each value is today's default, which the run that the archive holds did not have."""
    shutil.unpack_archive(Path(__file__).with_name("fine_tuning_1.zip"), tmp_path)
    fields = {"pretrained": "base", "dataset": "chats.jsonl", "lora_rank": 2, "policy": "none", "sample_tokens": 4}
    flags = [f"--config.{field}={x}" for field, x in (fields | {name: value}).items()]
    with mock.patch.object(jax, "devices", return_value=jax.devices()[:1]):
        status, _, error = command_line("--config", "finetune_llama", "--workdir", "run", *flags)
    assert (status, message in error) == (2, True)
    config = load_config("finetune_llama", **fields)
    config[name] = value  # As a config file would.
    with pytest.raises(UserError, match=message):
        train_and_evaluate(config, "run", devices=jax.devices()[:1])


def test_a_deleted_model_is_exported_again(read_weights):
    before = read_weights(Path("lora/model"))
    shutil.rmtree("lora/model")
    Path("text.txt").unlink()
    run()
    for name, tensor in read_weights(Path("lora/model")).items():
        np.testing.assert_allclose(tensor, before.pop(name), atol=1e-6)
    assert not before


def test_a_run_knows_which_text_it_held_out(scored):
    text = Path("text.txt").read_text()
    first, second = text.index(" ", 500), text.index(" ", 1000)

    def split(train, validation):
        Path("a.txt").write_text(train)
        Path("b.txt").write_text(validation)
        return scored(dataset="a.txt", validation_dataset="b.txt")

    assert split(text[:first], text[first:]) == split(text[:first], text[first:])
    with pytest.raises(UserError, match="whose data and validation data changed"):
        split(text[:second], text[second:])
    with pytest.raises(UserError, match=r"(?s)whose validation data changed.*validation_dataset=b\.txt"):
        split(text[:first], text[second:])


@pytest.mark.parametrize(("dataset", "workdir"), [("data", "data/run"), ("data", "data"), ("data/**/*.*l", "data/run")])
def test_a_runs_own_files_do_not_join_its_data(scored, dataset, workdir):
    Path("data").mkdir()
    Path("data/documents.jsonl").write_text('{"text": "the cat"}\n' * 2)
    assert scored(dataset=dataset, workdir=workdir) == scored(dataset=dataset, workdir=workdir)


def test_a_link_to_a_folder_above_brings_no_other_data(preview):
    Path("data").mkdir()
    Path("data/a.txt").write_text("ab")
    Path("data/up").symlink_to("..")
    assert preview("data") == ["a«b»"]


def test_a_finished_run_outlives_a_base_whose_name_could_be_the_hubs(scored, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    summary = scored()
    shutil.rmtree("base")
    assert scored() == summary


def test_a_run_that_kept_no_best_checkpoint_does_not_export_its_last_as_that():
    with pytest.raises(UserError, match="kept no best checkpoint"):
        run(export_checkpoint="best")


def test_evaluate_counts_what_training_did_where_only_the_export_names_a_turns_end(llama, lines_file):
    llama.added, llama.config["vocab_size"] = [("<end>", True)], 265
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        llama.tensors[name] = llama.tensors[name][[*range(264), 0]]
    llama.settings["chat_template"] = llama.settings["chat_template"].replace("eos_token", "'<end>'")
    data = lines_file([{"question": "1", "answer": "ok"}] * 2)
    fields = {"pretrained": llama.write(), "dataset": data, "lora_rank": 0, "num_steps": 0, "sample_tokens": 0}
    run("new", **fields)
    config = load_config("finetune_llama", **FIELDS | SIZES | fields)
    tasks = LanguageTask(config), LanguageTask.for_finished_run(config, Path("new"), data)
    assert [task.corpus.learned_ids for task in tasks] == [{*tasks[0].tokenizer.encode("ok<end>\n"), 263}] * 2
    assert tasks[1].pretrained.chat.stop_ids == [263, 264]
