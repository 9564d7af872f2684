"""The policy `auto` follows the chip that a run is on, and the run records what it chose."""

import json

import jax
import pytest

import scaled_training as st
from scaled_training.core import hardware, policy
from scaled_training.experiments import UserError, load_config
from scaled_training.experiments.config.records import describe
from scaled_training.experiments.tasks.registry import check_config
from scaled_training.experiments.training.loop import Loop

pytestmark = pytest.mark.usefixtures("no_plots")


@pytest.fixture
def move_to(monkeypatch):
    return lambda kind: monkeypatch.setattr(policy, "chip_of", lambda device: hardware.chip_named(kind))


def test_a_run_goes_on_under_each_chips_choice(tiny, tmp_path, move_to, monkeypatch, command_line, capsys):
    run, operands = Loop.run, []
    monkeypatch.setattr(Loop, "run", lambda loop, x: operands.append(loop.state.train.policy.operands) or run(loop, x))
    for epochs, kind in enumerate(["NVIDIA H100 80GB HBM3", "TPU v6 lite"], 1):
        move_to(kind)
        summary = tiny.run(tmp_path, policy="auto", num_epochs=epochs)
    assert operands == [st.Format("e4m3"), st.Format("int8")]
    assert (summary["policy"], summary["steps"]) == ("auto", 12)
    assert summary["auto"] == [
        {"from_step": 0, "chip": "Hopper", "operands": "e4m3"},
        {"from_step": 6, "chip": "TPU v6", "operands": "int8"},
    ]
    assert {row["step"]: row["chip"] for row in tiny.metrics(tmp_path)} == {
        4: "Hopper",
        6: "Hopper",
        8: "TPU v6",
        12: "TPU v6",
    }

    move_to("cpu")
    assert tiny.run(tmp_path, policy="auto", num_epochs=2) == summary
    assert "under auto (int8 operands, for TPU v6)" in capsys.readouterr().out
    status, printed, said = command_line(*tiny.flags(tmp_path), "--evaluate", tiny.dataset)
    assert (status, json.loads(printed)["test_loss"]) == (0, pytest.approx(summary["test_loss"], rel=0.01))
    assert "under auto (bfloat16 operands, for cpu)" in said


def test_overrides_move_with_it_and_may_not_change(exporter, move_to):
    for epochs, kind in enumerate(["H100", "A100"], 1):
        move_to(kind)
        summary = exporter.run("run", policy=st.Policy.auto().override({"w": "fp32"}), num_epochs=epochs, report=False)
    assert [(each["from_step"], each["chip"]) for each in summary["auto"]] == [(0, "Hopper"), (2, "Ampere")]
    with pytest.raises(UserError, match="another config"):
        exporter.run("run", policy=st.Policy.auto().override({"w": "bf16"}), num_epochs=2)


def test_a_sweep_can_compare_two_chips_choices():
    assert describe(st.Policy.auto("H100")) != describe(st.Policy.auto("A100"))


@pytest.mark.parametrize("name", ["default", "shakespeare", "finetune_llama"])
def test_checking_a_config_looks_at_no_device(name, monkeypatch):
    monkeypatch.setattr(jax, "devices", lambda: pytest.fail("That would start JAX before the other processes."))
    config = load_config(name, policy="auto")
    check_config(config)
    assert describe(config)["policy"] == "auto"
