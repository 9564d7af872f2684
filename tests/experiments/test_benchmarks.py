"""That the benchmark runs and counts bytes rightly. Its timings are not judged here."""

import re
from unittest import mock

import jax
import pytest

from scaled_training.experiments.benchmarks import __main__ as command
from scaled_training.experiments.benchmarks.contenders import USUAL_CONTENDERS
from scaled_training.experiments.benchmarks.h100 import fine_tuning
from scaled_training.experiments.benchmarks.h100.hlo import read_entry
from scaled_training.experiments.benchmarks.h100.roofline import kernels
from scaled_training.experiments.benchmarks.workloads import H100_WORKLOADS, MLP, Workload, workloads


@pytest.fixture(scope="module", autouse=True)
def compile_quickly():
    """No figure that is judged here depends on LLVM's optimizer."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


def test_it_prints_a_row_for_each_contender(monkeypatch, capsys):
    monkeypatch.setattr(command, "workloads", lambda platform: {"mlp": Workload(MLP(width=32), (4,))})
    command.main(["--contenders", "flax-float16", "flax-fp8", "fp16", "fp8", "--rounds", "1"])
    rows = {line.split()[0]: list(map(float, line.split()[1:])) for line in capsys.readouterr().out.splitlines()[3:]}
    assert list(rows) == ["float32", "flax-float16", "flax-fp8", "fp16", "fp8"]
    assert [rows["float32"][column] for column in (1, 3, 6)] == [1, 1, 1]
    assert [rows[name][4] for name in ("float32", "fp16", "fp8")] == pytest.approx([12, 6, 4.07], abs=0.02)


@pytest.mark.parametrize("name", workloads("gpu"))
def test_all_contenders_states_fit_on_one_accelerator(name):
    workload = workloads("gpu")[name]
    variables = jax.eval_shape(lambda: workload.model.init(jax.random.key(0), workload.batch()[0]))
    parameters = sum(leaf.size for leaf in jax.tree.leaves(variables))
    assert (
        12 * parameters * (1 + len(USUAL_CONTENDERS)) < 0.75 * 80e9
    )  # no state outweighs float32's; JAX takes 75% of a card


# A loop of three turns, each with a kernel that reads one row of a table, and then an FP8 matmul.
COMPILED = """
%row (table: f32[8,1024], index: s32[]) -> bf16[1,1024] {
  %table = f32[8,1024]{1,0} parameter(0)
  %index = s32[] parameter(1)
  %slice = f32[1,1024]{1,0} dynamic-slice(%table, %index, %index), dynamic_slice_sizes={1,1024}
  ROOT %narrow = bf16[1,1024]{1,0} convert(%slice)
}

%goes_on (carry.0: f32[8,1024]) -> pred[] {
  ROOT %yes = pred[] constant(true)
}

%turn (carry: f32[8,1024]) -> f32[8,1024] {
  %zero = s32[] constant(0)
  %carry = f32[8,1024]{1,0} parameter(0)
  ROOT %fusion = bf16[1,1024]{1,0} fusion(%carry, %zero), kind=kLoop, calls=%row
}

ENTRY %main (a: f8e4m3fn[8192,4096], b: f8e5m2[2048,4096], c: f32[8,1024]) -> bf16[8192,2048] {
  %a = f8e4m3fn[8192,4096]{1,0} parameter(0)
  %b = f8e5m2[2048,4096]{1,0} parameter(1)
  %c = f32[8,1024]{1,0} parameter(2)
  %loop = f32[8,1024]{1,0} while(%c), condition=%goes_on, body=%turn, backend_config={"known_trip_count":{"n":"3"}}
  ROOT %gemm = (bf16[8192,2048]{1,0}, s8[33554432]{0}) custom-call(%a, /*index=1*/%b), \
custom_call_target="__cublas$lt$matmul$f8", backend_config={"lhs_contracting_dimensions":["1"]}
}
"""


def test_the_model_counts_each_kernels_bytes_and_operations():
    row, gemm = kernels(read_entry(COMPILED))
    assert (row.runs, row.bytes) == (3, 4 * 1024 + 4 + 2 * 1024)
    assert (gemm.operations, gemm.bytes) == (2 * 8192 * 2048 * 4096, (8192 + 2048) * 4096 + 2 * 8192 * 2048)
    assert row.seconds == pytest.approx(3 * (2e-6 + row.bytes / 3e12))
    assert gemm.seconds == pytest.approx(2e-6 + gemm.operations / 1400e12)


def test_a_matmul_inside_a_fusion_is_still_a_matmul():
    entry = "ENTRY %main () -> bf16[] {\n  ROOT %all = bf16[] fusion(), kind=kCustom, calls=%inner\n}"
    wrapped = COMPILED.replace("ENTRY %main", "%inner") + entry
    assert [kernel.operations for kernel in kernels(read_entry(wrapped))] == [2 * 8192 * 2048 * 4096]


def test_the_h100_table_is_labelled_as_modelled(monkeypatch, capsys):
    """A CPU stands in for the card, whose compiler is an optional install."""
    monkeypatch.setattr(command, "absent_h100", lambda: jax.devices()[0])
    monkeypatch.setattr(command, "H100_WORKLOADS", {"mlp": Workload(MLP(width=1024), (4,))})
    command.main(["--h100", "--contenders", "bf16"])
    title, _, header, *rows = capsys.readouterr().out.splitlines()
    assert "modelled, not measured" in title and "modelled ms" in header
    mixed, ours = ([float(x) for x in row.split()[1:]] for row in rows)
    assert (mixed[2], mixed[3], ours[3]) == (1, 0.02, 0.01)


def test_the_fine_tuning_table_is_of_llama_3_8b_with_a_bfloat16_baseline(monkeypatch, capsys):
    """The steps are only traced here, and the compiler's figures are stood in for by the arguments' bytes."""
    matmuls = []

    def trace(device, step, state, batch):
        matmuls.append(re.findall(r"dot_general.*: \(tensor<.*?x(\w+)>,", jax.jit(step).lower(state, batch).as_text()))
        size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))
        sizes = {"argument": size, "temp": 2e9, "output": size, "alias": size - 1e9}
        return mock.Mock(memory_analysis=lambda: mock.Mock(**{f"{k}_size_in_bytes": v for k, v in sizes.items()}))

    monkeypatch.setattr(command, "absent_h100", lambda: None)
    monkeypatch.setattr(fine_tuning, "compile_step", trace)
    command.main(["--h100", "--fine-tune", "16", "--contenders", "flax-bfloat16"])
    title, *_, row = capsys.readouterr().out.splitlines()
    state = (2 * 8_030_261_248 + 12 * 41_943_040) / 1e9  # the model's parameters, and the adapters'
    assert "XLA's figure" in title
    assert [float(x) for x in row.split()[1:]] == pytest.approx([state, 3, state + 3], abs=0.01)
    assert sum(kind.endswith("bf16") for kind in matmuls[0]) > 0.9 * len(matmuls[0])


@pytest.mark.parametrize("name", H100_WORKLOADS)
def test_the_h100_models_give_a_logit_for_each_label(name):
    workload = H100_WORKLOADS[name]
    inputs, labels = jax.eval_shape(workload.batch)
    logits, _ = jax.eval_shape(workload.model.init_with_output, jax.random.key(0), inputs)
    assert logits.shape[:-1] == labels.shape


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--models", "llama"], "--h100 has models of its own"),
        (["--kernels", "3"], "needs --h100"),
        (["--fine-tune", "0"], "needs --h100"),
        (["--h100", "--fine-tune", "0", "--contenders", "qwix-fp8"], "compares flax-bfloat16 and the presets"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    with pytest.raises(SystemExit):
        command.main(arguments)
    assert message in capsys.readouterr().err
