import functools
import json
import os
import sys

import flax.linen as nn
import optax
import pytest
from flax import nnx
from ml_collections import ConfigDict

from scaled_training.experiments import UserError, load_config
from scaled_training.experiments.config.loading import shipped_configs
from scaled_training.experiments.config.records import record
from scaled_training.experiments.tasks.registry import check_config
from scaled_training.experiments.training import train


@pytest.fixture
def started(monkeypatch):
    """The configs that the command line would have trained."""
    configs = []
    monkeypatch.setattr(train, "train_and_evaluate", lambda config, workdir: configs.append(config))
    return configs


def assert_short_error(result, *expected):
    status, _, error = result
    assert status == 2
    assert len(error.splitlines()) <= 3
    for words in expected:
        assert words in error


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--config.learning_rat=1", "Did you mean learning_rate?"),
        ("--config.seed.x=1", "no field seed.x"),
        ("--config.policy=fp61", "Unknown policy 'fp61'. Did you mean fp16?"),
        ("--config.model=vit", "cnn, mlp, resnet"),
        ("--config.optimizer=adm", "Did you mean adam?"),
        ("--config.sharding=zero", "data, fsdp"),
        ("--config.learning_rate=nan", "learning_rate is nan"),
        ("--config.learning_rate -1", "learning_rate is -1.0"),
        ("--config.learning_rate=0,1", "must be a number"),
        ("--config.batch_size=1.5", "must be a whole number"),
        ("--config.batch_size=0", "at least 1"),
        ("--config.batch_size=18", "among 4 devices. Use a multiple of 4, such as 16 or 20"),
        ("--config.accumulation_steps=3", "4 devices times 3 accumulation steps"),
        ("--config.num_epochs=0", "num_epochs is 0"),
        ("--config.momentum=1", "below 1"),
        ("--config.report=maybe", "true or false"),
        ("--config.seed", "needs a value"),
        ("--config.model_args={'depth':2}", "'depth'"),
        ("--config.dataset=nowhere/digits", "nowhere/digits is not a file"),
        ("--config.init_from=nowhere", "init_from is nowhere"),
        ("policy=fp8", "Unexpected argument policy=fp8"),
        ("--policy=fp8", "--config.FIELD=VALUE"),
        ("--run-index 0", "defines no sweep"),
        ("--config defualt", "Did you mean default?"),
        ("--config configs/missing.py", "configs/missing.py is not a file"),
        ("--coordinator 127.0.0.1:1", "all of --coordinator"),
        ("--coordinator 127.0.0.1 --num-processes 2 --process-id 0", "HOST:PORT"),
        ("--coordinator 127.0.0.1:1 --num-processes 2 --process-id 2", "counts from 0"),
    ],
)
def test_bad_flags_are_refused_before_the_workdir_exists(command_line, tiny, tmp_path, flags, expected):
    assert_short_error(command_line(*tiny.flags(tmp_path / "run"), *flags.split()), expected)
    assert not (tmp_path / "run").exists()


def test_both_flags_are_needed(command_line):
    assert_short_error(command_line("--config", "default"), "--workdir")


def test_a_batch_larger_than_the_data_leaves_the_workdir_usable(command_line, tiny, tmp_path):
    assert_short_error(command_line(*tiny.flags(tmp_path), "--config.batch_size=128"), "only 96 training images")
    assert not (tmp_path / "config.json").exists()


@pytest.mark.parametrize("below", ["", "run"])
def test_an_unwritable_workdir(command_line, tiny, tmp_path, below):
    (tmp_path / "file").write_text("mine")
    assert_short_error(command_line(*tiny.flags(tmp_path / "file" / below)), "Can't write to the workdir")


@pytest.mark.parametrize("config", ["default", "precision_sweep"])
def test_a_url_is_not_taken_for_a_local_folder(command_line, tmp_path, monkeypatch, config):
    monkeypatch.chdir(tmp_path)
    assert_short_error(command_line("--config", config, "--workdir", "s3://bucket/run"), "is a URL")
    assert not list(tmp_path.iterdir())


class Linen(nn.Module):
    num_classes: int
    width: int


class NNX(nnx.Module):
    def __init__(self, width, image_shape, *, rngs):
        pass


@pytest.mark.parametrize("model", [Linen, NNX, lambda num_classes, width: None], ids=["linen", "nnx", "function"])
def test_a_models_arguments_are_checked_with_the_config(model):
    check_config(load_config("default", model=model, model_args=ConfigDict({"width": 8})))
    check_config(load_config("default", model=functools.partial(model, width=8)))
    for model_args, cause in (({}, "missing.*'width'"), ({"width": 8, "depth": 2}, "unexpected.*'depth'")):
        with pytest.raises(UserError, match=cause):
            check_config(load_config("default", model=model, model_args=ConfigDict(model_args)))


def test_an_optimizer_must_be_a_function_of_the_learning_rate():
    check_config(load_config("default", optimizer=optax.adam))
    with pytest.raises(UserError, match="Give a function that makes one"):
        check_config(load_config("default", optimizer=optax.adam(1e-3)))


def test_another_programs_folder_is_left_alone(command_line, tiny, tmp_path):
    (tmp_path / "config.json").write_text('{"n_layer": 6}')
    assert_short_error(command_line(*tiny.flags(tmp_path)), "would overwrite")
    assert (tmp_path / "config.json").read_text() == '{"n_layer": 6}'


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("config.learning_rat = 1.0; return config", "line 4: The config has no field learning_rat. Did you mean"),
        ("config.batch_size = 'big'; return config", "line 4: TypeError"),
        ("return config +", "line 4"),
        ("import missing_module", "line 4: ModuleNotFoundError"),
        ("pass", "return the ConfigDict"),
        ("return type(config)()", "no field task"),
    ],
)
def test_a_fault_in_a_config_file_gives_its_line(command_line, tmp_path, body, expected):
    path = tmp_path / "mine.py"
    start = "from scaled_training.configs import default\ndef get_config():\n    config = default.get_config()\n"
    path.write_text(f"{start}    {body}\n")
    assert_short_error(command_line("--config", path, "--workdir", tmp_path / "run"), expected)


def test_fields_are_read_as_their_types(command_line, tiny, started):
    flags = (
        "--config.report true --config.learning_rate=1 --config.seed 7 --config.model_args.width=8 --config.model=mlp"
    )
    assert command_line(*tiny.flags("run"), *flags.split(), "--config.dataset=a:b=c")[0] == 0
    assert command_line("--config=default", "--workdir=run", "--config.report", "false")[0] == 0
    expected = {"report": True, "learning_rate": 1.0, "seed": 7, "model_args": {"width": 8}, "model": "mlp"}
    assert json.dumps({name: record(started[0][name]) for name in expected}) == json.dumps(expected)
    assert started[0].dataset == "a:b=c"
    assert started[1].report is False


def test_a_config_anywhere_can_import_its_sibling(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", sys.path.copy())
    folder = tmp_path / "12:30 runs"
    folder.mkdir()
    (folder / "sibling_of_a_config.py").write_text("from scaled_training.configs.mnist import get_config")
    (folder / "mine.py").write_text("from sibling_of_a_config import get_config")
    assert load_config(folder / "mine.py").dataset == "mnist"


@pytest.mark.parametrize("name", ["mine.py", "MINE.PY"])
def test_a_config_is_read_as_it_is_now(tmp_path, monkeypatch, name):
    monkeypatch.setattr("sys.path", sys.path.copy())
    monkeypatch.setattr("sys.dont_write_bytecode", False)
    path = tmp_path / name
    for seed in (1, 2):  # As a script rewrites it between runs: the same size, in the same second.
        source = f"from ml_collections import ConfigDict\r\nget_config = lambda: ConfigDict({{'seed': {seed}}})\r\n"
        path.write_bytes(source.encode("utf-8-sig"))
        os.utime(path, (1e9, 1e9))
        assert load_config(path).seed == seed


@pytest.mark.parametrize("name", shipped_configs())
def test_shipped_configs_are_valid(name):
    config = load_config(name)
    check_config(config)
    assert config.is_locked
    assert {"policy", "dataset", "learning_rate", "batch_size", "seed", "checkpoint_every_steps"} <= set(config)


def test_help_is_short_and_lists_a_configs_fields(command_line):
    status, printed, _ = command_line("--help")
    assert status == 0
    assert len(printed.splitlines()) < 35
    assert "precision_sweep" in printed
    assert "--config.momentum=0.9" in command_line("--config", "default", "--help")[1]
