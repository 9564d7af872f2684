"""Workdirs that a release wrote still open. Never rewrite an archive: add one for each new format.

For each task, format_1.zip holds a finished workdir without its plots, its data, and the parameters that the same
release had there (`saved`) and after a run twice as long (`continued`). format_1_adamax.zip holds the
same for a run whose second moments that release held in 8 bits, and this one holds wider. format_1_exports.zip is
from the last release without a ledger: an image run that is `finished`, the same `stopped` while it was extended, and a
`lora` run with its `base` and its exports. format_1_ledger.zip is from the first release with a ledger: image runs
under `fp8` and `fp8_minimal`, and the fine-tune `fp8_lora` with its base and its data. format_1_int8.zip is
from the same release: an image run whose config holds a `Policy` of its own.
"""

import dataclasses
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict
from PIL import Image

import scaled_training as st
from scaled_training.experiments import UserError, load_config, load_params, train_and_evaluate
from scaled_training.experiments.training.loop import Loop
from scaled_training.experiments.workdir.tensors import name_of, parts_of, tensors
from support import assert_same_bits, l2_error

IMAGE = {"dataset": "digits.npz", "policy": "fp8", "optimizer": "adam"}
LANGUAGE = {"dataset": "text.txt", "policy": "none", "learning_rate": 0.02, "schedule_steps": 8, "sample_tokens": 0}
SIZES = {"features": 16, "num_heads": 2, "num_layers": 1, "sequence_length": 16, "batch_size": 8}
LORA = {"pretrained": "llama", "dataset": "sums.jsonl", "lora_rank": 2, "learning_rate": 0.01, "schedule_steps": 8}


@pytest.fixture(params=["image", "adamax", "language", "finished", "fp8", "fp8_minimal", "fp8_lora"])
def workdir(request, tmp_path, monkeypatch, no_plots):
    for archive in Path(__file__).parent.glob("format_1*.zip"):
        shutil.unpack_archive(archive, tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path / request.param


def run(tiny, workdir, length):
    if workdir.name in ("image", "finished", "stopped"):
        return tiny.run(workdir, num_epochs=length, **IMAGE)
    if workdir.name == "adamax":
        return tiny.run(workdir, num_epochs=length, **IMAGE | {"optimizer": optax.adamax})
    if workdir.name in ("fp8", "fp8_minimal"):
        return tiny.run(workdir, num_epochs=length, **IMAGE | {"policy": workdir.name})
    if workdir.name == "int8":
        policy = dataclasses.replace(st.Policy.of("int8"), hadamard_size=16)
        return tiny.run(workdir, num_epochs=length, **IMAGE | {"policy": policy})
    if workdir.name == "fp8_lora":
        config = load_config("finetune_llama", num_steps=4 * length, sequence_length=16, sample_tokens=0, **LORA)
    else:
        config = load_config("shakespeare", num_steps=4 * length, **LANGUAGE, **SIZES)
    return train_and_evaluate(config, workdir, devices=jax.devices()[:1])


def params_of(workdir):
    return {"/".join(map(str, path)): x for path, x in flatten_dict(load_params(workdir)).items()}


def archived(workdir, name):
    with np.load(f"{workdir}_{name}.npz") as arrays:
        return dict(arrays)


def test_its_parameters_and_summary_read_the_same(tiny, workdir):
    assert_same_bits(params_of(workdir), archived(workdir, "saved"))
    summary = json.loads((workdir / "summary.json").read_text())
    assert run(tiny, workdir, length=1) == summary


def test_it_continues_with_its_moments_and_logs(tiny, workdir, capsys):
    logged = (workdir / "metrics.jsonl").read_text()
    run(tiny, workdir, length=2)
    assert "Resuming from step" in capsys.readouterr().out
    assert (workdir / "metrics.jsonl").read_text().startswith(logged)
    # Another processor may round otherwise. With its moments lost, the image run ends 0.17 away.
    # Under `fp8_minimal` it ends 0.21 away then, and 0.09 in its own release with other bits for stochastic rounding.
    bound = 0.12 if workdir.name == "fp8_minimal" else 0.02
    assert l2_error(params_of(workdir), archived(workdir, "continued")) < bound


@pytest.mark.parametrize("workdir", ["fp8_minimal", "int8"], indirect=True)
def test_its_8_and_4_bit_tensors_resume_bit_for_bit(tiny, workdir, monkeypatch):
    restored = {}

    def stop(loop, folder):
        restored.update({name_of(path): x for path, x in tensors(loop.state.arrays()).items()})
        raise KeyboardInterrupt

    monkeypatch.setattr(Loop, "run", stop)
    with pytest.raises(KeyboardInterrupt):
        run(tiny, workdir, length=2)
    saved = tiny.arrays(workdir, 6)
    names = [name for name, parts in saved.items() if name.endswith("kernel") and parts["data"].itemsize == 1]
    assert len(names) == (6 if workdir.name == "fp8_minimal" else 4)
    assert_same_bits({name: parts_of(restored[name]) for name in names}, {name: saved[name] for name in names})


@pytest.mark.parametrize("workdir", ["stopped"], indirect=True)
def test_a_stopped_run_resumes_and_leaves_what_a_user_has_added(tiny, workdir):
    (workdir / "sample.txt").write_text("mine")
    run(tiny, workdir, length=2)
    assert l2_error(params_of(workdir), archived(workdir.with_name("finished"), "continued")) < 0.02
    assert (workdir / "sample.txt").read_text() == "mine"


@pytest.mark.parametrize("workdir", ["image", "finished", "fp8"], indirect=True)
def test_it_predicts_and_knows_its_data(tiny, workdir, digits, command_line):
    status, printed, _ = command_line(*tiny.flags(workdir)[:4], "--predict", "new.png")
    x = np.asarray(Image.open("new.png"))[None] / 255
    logits = tiny.config().model(4).apply({"params": load_params(workdir)}, x, train=False)
    assert (status, printed.splitlines()[1].split(",")[1]) == (0, str(logits.argmax()))
    assert (workdir / "predictions.csv").read_bytes() == printed.encode()
    np.savez("digits.npz", **digits | {"y_train": digits["y_train"][::-1]})
    with pytest.raises(UserError, match="whose data changed"):
        run(tiny, workdir, length=1)
