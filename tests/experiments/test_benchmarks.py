"""That the benchmark runs and counts bytes rightly. Its timings are not judged here."""

import importlib.util
import json
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import scaled_training as st
from scaled_training.experiments.benchmarks import __main__ as command
from scaled_training.experiments.benchmarks import check
from scaled_training.experiments.benchmarks.check import correctness, speed
from scaled_training.experiments.benchmarks.compiled import fine_tuning, plot
from scaled_training.experiments.benchmarks.compiled import measure as compiled_measure
from scaled_training.experiments.benchmarks.compiled.cards import A100, H100, absent_mesh, compile_step
from scaled_training.experiments.benchmarks.compiled.hlo import read_entry
from scaled_training.experiments.benchmarks.compiled.roofline import kernels
from scaled_training.experiments.benchmarks.contenders import NARROW_PRESETS, USUAL_CONTENDERS
from scaled_training.experiments.benchmarks.workloads import COMPILED_WORKLOADS, MLP, Workload, workloads

TINY = Workload(MLP(width=32), (4,))


def cpu_mesh(card, count=1):
    """CPUs stand in for the cards, whose compiler is an optional install."""
    return jax.sharding.Mesh(jax.devices()[:count], "cards")


@pytest.fixture(scope="module", autouse=True)
def compile_quickly():
    """No figure that is judged here depends on tracing afresh."""
    with mock.patch.object(jax, "clear_caches"):
        yield


def test_it_prints_a_row_for_each_contender(monkeypatch, capsys):
    monkeypatch.setattr(command, "workloads", lambda platform: {"mlp": TINY})
    command.main(["--contenders", "flax-float16", "flax-fp8", "fp16", "fp8", "--rounds", "1"])
    rows = {line.split()[0]: list(map(float, line.split()[1:])) for line in capsys.readouterr().out.splitlines()[3:]}
    assert list(rows) == ["float32", "flax-float16", "flax-fp8", "fp16", "fp8"]
    assert [rows["float32"][column] for column in (1, 3, 6)] == [1, 1, 1]
    assert [rows[name][4] for name in ("float32", "fp16", "fp8")] == pytest.approx([12, 6.03, 4.09], abs=0.02)


@pytest.mark.parametrize("name", workloads("gpu"))
def test_all_contenders_states_fit_on_one_accelerator(name):
    workload = workloads("gpu")[name]
    variables = jax.eval_shape(lambda: workload.model.init(jax.random.key(0), workload.batch()[0]))
    parameters = sum(leaf.size for leaf in jax.tree.leaves(variables))
    each = [6 if name in ("auto", *NARROW_PRESETS) else 12 for name in ("float32", *USUAL_CONTENDERS)]  # bytes, at most
    assert parameters * sum(each) < 0.75 * 80e9  # JAX takes 75% of a card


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
    assert H100.rates.seconds(row) == pytest.approx(3 * (2e-6 + row.bytes / 3e12))
    assert H100.rates.seconds(gemm) == pytest.approx(2e-6 + gemm.operations / 1400e12)


def test_a_matmul_inside_a_fusion_is_still_a_matmul():
    entry = "ENTRY %main () -> bf16[] {\n  ROOT %all = bf16[] fusion(), kind=kCustom, calls=%inner\n}"
    wrapped = COMPILED.replace("ENTRY %main", "%inner") + entry
    assert [kernel.operations for kernel in kernels(read_entry(wrapped))] == [2 * 8192 * 2048 * 4096]


# Triton's matmul of integers, cuDNN's causal attention, and three collectives.
PRODUCTION = """
%triton (p: s8[512,4096], q: s8[1024,4096]) -> bf16[512,1024] {
  %p = s8[512,4096]{1,0} parameter(0)
  %q = s8[1024,4096]{1,0} parameter(1)
  %sums = s32[512,1024]{1,0} dot(%p, %q), lhs_contracting_dims={1}, rhs_contracting_dims={1}
  ROOT %out = bf16[512,1024]{1,0} convert(%sums)
}

ENTRY %main (x: s8[512,4096], shard: s8[128,4096], y: bf16[2,64,8,16]) -> bf16[512,1024] {
  %x = s8[512,4096]{1,0} parameter(0)
  %shard = s8[128,4096]{1,0} parameter(1)
  %y = bf16[2,64,8,16]{3,2,1,0} parameter(2)
  %start = ((s8[128,4096]{1,0}), s8[1024,4096]{1,0}) all-gather-start(%shard), dimensions={0}
  %w = s8[1024,4096]{1,0} all-gather-done(%start)
  %gemm = bf16[512,1024]{1,0} fusion(%x, %w), kind=kCustom, calls=%triton
  %attention = (bf16[2,8,64,16]{3,1,2,0}, u8[0]{0}) custom-call(%y, %y, %y), \
custom_call_target="__cudnn$fmhaSoftmax", backend_config={"mask_type": "CAUSAL"}
  %part = bf16[64,1024]{1,0} reduce-scatter(%gemm), dimensions={0}
  ROOT %sum = bf16[512,1024]{1,0} all-reduce(%gemm)
}
"""


def test_it_prices_tritons_matmuls_and_fused_attention_and_counts_what_is_sent():
    gather, gemm, attention, scatter, total = kernels(read_entry(PRODUCTION))
    assert (gemm.operand_type, gemm.bytes) == ("s8", (512 + 1024) * 4096 + 2 * 512 * 1024)
    assert A100.rates.seconds(gemm) == pytest.approx(2e-6 + 2 * 512 * 1024 * 4096 / 440e12)
    assert attention.operations == 2 * (2 * 2 * 8 * 64 * 64 * 16) / 2
    sent = [kernel.sent(8) for kernel in (gather, scatter, total, gemm)]
    assert sent == [7 * 128 * 4096, 7 / 8 * 2**20, 14 / 8 * 2**20, 0]
    assert A100.rates.seconds(gather) == 0


def test_on_several_cards_each_holds_its_share_of_a_weight():
    state = {"weights": jnp.zeros((3, 1024, 8)), "gains": jnp.zeros((3, 8))}
    compiled = compile_step(cpu_mesh(H100, 4), lambda state, batch: (state, batch.sum()), state, jnp.zeros((8, 2)))
    assert compiled.memory_analysis().argument_size_in_bytes == 4 * (3 * 256 * 8 + 3 * 8 + 2 * 2)


def test_a_cards_table_is_labelled_as_modelled(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(command, "absent_mesh", cpu_mesh)
    monkeypatch.setattr(compiled_measure, "absent_mesh", cpu_mesh)
    monkeypatch.setattr(command, "COMPILED_WORKLOADS", {"mlp": Workload(MLP(width=1024), (4,))})
    command.main(["--a100", "--contenders", "bf16", "--kernels", "1", "--plot", str(tmp_path / "a.png")])
    title, _, header, *rows = capsys.readouterr().out.splitlines()
    assert "A100. Times are modelled, not measured" in title and "modelled ms" in header
    mixed, ours = ([float(x) for x in row.split()[1:]] for row in rows[::2])
    assert all(" ms  " in kernel for kernel in rows[1::2])
    assert (mixed[2], mixed[3], ours[3]) == (1, 0.02, 0.01)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_the_plot_has_a_bar_for_each_ratio_and_none_for_a_failure():
    mixed = {"contender": "flax-bfloat16", "time": 1, "memory": 1}
    works, fails = {"contender": "fp8", "time": 0.8, "memory": 0.5}, {"contender": "fp8", "error": "TypeError"}
    panels = plot.draw("H100", {"llama": [mixed, works], "resnet": [mixed, fails]}).axes
    heights = [[bar.get_height() for bar in axes.patches] for axes in panels]
    np.testing.assert_array_equal(heights, [[0.8, np.nan], [0.5, np.nan]])


def test_the_fine_tuning_table_is_of_llama_3_8b_with_a_bfloat16_baseline(monkeypatch, capsys):
    """The steps are only traced here, and the compiler's figures are stood in for by the arguments' bytes."""
    matmuls = []

    def trace(mesh, step, state, batch):
        matmuls.append(re.findall(r"dot_general.*: \(tensor<.*?x(\w+)>,", jax.jit(step).lower(state, batch).as_text()))
        size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))
        sizes = {"argument": size, "temp": 2e9, "output": size, "alias": size - 1e9}
        return mock.Mock(memory_analysis=lambda: mock.Mock(**{f"{k}_size_in_bytes": v for k, v in sizes.items()}))

    monkeypatch.setattr(command, "absent_mesh", cpu_mesh)
    monkeypatch.setattr(fine_tuning, "compile_step", trace)
    command.main(["--h100", "--fine-tune", "16", "--contenders", "flax-bfloat16"])
    title, *_, row = capsys.readouterr().out.splitlines()
    state = (2 * 8_030_261_248 + 12 * 41_943_040) / 1e9  # the model's parameters, and the adapters'
    assert "XLA's figure" in title
    assert [float(x) for x in row.split()[1:]] == pytest.approx([state, 3, state + 3], abs=0.01)
    assert sum(kind.endswith("bf16") for kind in matmuls[0]) > 0.9 * len(matmuls[0])


# The measured scales and the bounded ones, in a model of one layer. A checkpoint's are made twice.
SCALES = {
    "llama": (16, 2),
    "production": (30, 2),
    "gpt": (14, 2),
    "gpt2": (18, 3),
    "vit": (13, 2),
    "dit": (19, 2),
    "moe": (27, 2),
}


@pytest.mark.parametrize("name", SCALES)
def test_how_many_tensors_of_each_model_take_a_measuring_pass(name):
    """Each is a pass over memory. If a change adds one, run the benchmark before you change these counts."""
    workload = COMPILED_WORKLOADS[name]
    model = workload.model.clone(layers=1)
    model = model.clone(attention=None) if hasattr(model, "attention") else model  # cuDNN needs its plugin
    inputs, targets = jax.eval_shape(workload.batch)

    def loss(variables, inputs, targets):
        return model.loss(model.apply(variables, inputs), targets)

    plan = st.plan(jax.grad(loss), "fp8")(jax.eval_shape(model.init, jax.random.key(0), inputs), inputs, targets)
    assert (plan.measured_scales, plan.bounded_scales) == SCALES[name]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--models", "llama"], "has models of its own"),
        (["--check", "--h100"], "not allowed with"),
        (["--check", "--contenders", "flax-fp8"], "needs a preset"),
        (["--check", "--json", "no/such/folder.json"], "can't be written"),
        (["--json", "results.json"], "needs --check"),
        (["--kernels", "3"], "needs --h100"),
        (["--plot", "a.png"], "needs --h100"),
        (["--h100", "--plot", "no/such/folder.png"], "can't be written"),
        (["--fine-tune", "0"], "needs --h100"),
        (["--h100", "--fine-tune", "0", "--contenders", "qwix-fp8"], "compares flax-bfloat16 and the presets"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    with pytest.raises(SystemExit):
        command.main(arguments)
    assert message in capsys.readouterr().err


@pytest.fixture
def run_check(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(check, "check_workloads", lambda platform: {"small": TINY, "large": TINY})
    monkeypatch.setattr(speed, "_TURN_SECONDS", 0)

    def run(*contenders):
        status = command.main(["--check", "--json", str(tmp_path / "out.json"), "--contenders", *contenders])
        return status, capsys.readouterr().out, json.loads((tmp_path / "out.json").read_text())

    return run


def test_the_check_passes_on_this_device_and_times_a_preset(run_check):
    status, printed, results = run_check("fp8")
    assert (status, results["passed"]) == (0, True) and "Every check passed" in printed
    assert {"storage", "rounding", "long sums", "rows apart", "training"} <= {
        row["check"] for row in results["checks"] if row["passed"]
    }
    assert [row["model"] for row in results["timings"]] == ["small", "small", "large", "large"]
    mixed, ours = results["timings"][2:]
    assert (mixed["contender"], mixed["time"], mixed["modelled"], ours["contender"]) == ("flax-bfloat16", 1, 1, "fp8")
    assert ours["memory"] < 1 and ours["step_ms"] > 0 and ours["modelled_ms"] > 0


def test_the_check_fails_where_rounding_is_dropped(run_check, monkeypatch):
    monkeypatch.setattr(check, "_SECONDS_TO_START_IN", 0)
    monkeypatch.setattr(st, "as_scaled_array", lambda x, format: x)
    monkeypatch.setattr(st, "autoscale", lambda function, policy: function)
    status, printed, results = run_check("fp8")
    assert (status, results["passed"], results["untimed"]) == (1, False, ["fp8"])
    assert "FAILED  fp8, storage" in printed and "FAILED  fp8, rounding" in printed


def summed_in(dtype, terms):
    """A matmul whose running sum has this type, and takes this many terms at a time."""

    def matmul(policy, a, b):
        total = np.zeros((len(a), b.shape[1]), dtype)
        for start in range(0, len(b), terms):
            total = (total + a[:, start : start + terms] @ b[start : start + terms]).astype(dtype)
        return total

    return matmul


INTEGERS = st.Policy.of("int8")


def test_short_running_sums_fail(monkeypatch):
    for dtype, passes in ((np.float32, True), (jnp.bfloat16, False)):
        monkeypatch.setattr(correctness, "_matmul", summed_in(dtype, 256))
        assert correctness.long_sums_are_whole(st.Policy.of("fp8")).passed is passes


@pytest.mark.skipif(not importlib.util.find_spec("jax_cuda13_plugin"), reason="needs the h100 extra, though no GPU")
@pytest.mark.parametrize(("side", "is_whole"), [(128, False), (correctness.WHOLE_RESULT, True)])
def test_xla_keeps_the_checks_long_sums_whole_on_a_card(side, is_whole):
    """If it splits them, a short running sum passes."""
    where = jax.NamedSharding(absent_mesh(H100), jax.P())
    shapes = (side, correctness.LONG_SUM), (correctness.LONG_SUM, side)
    lowered = jax.jit(st.autoscale(jnp.matmul, policy="fp8")).lower(
        *(jax.ShapeDtypeStruct(shape, jnp.float32, sharding=where) for shape in shapes)
    )
    (gemm,) = (x for x in kernels(read_entry(lowered.compile({"xla_gpu_autotune_level": 0}).as_text())) if x.operations)
    assert (gemm.instruction.results[0].size == side * side) == is_whole


def test_on_a_card_the_check_has_that_shape_and_a_short_sum_fails(monkeypatch):
    def truncated(policy, a, b):
        assert (*a.shape, b.shape[1]) == (correctness.WHOLE_RESULT, correctness.LONG_SUM, correctness.WHOLE_RESULT)
        return np.broadcast_to(summed_in(jnp.bfloat16, 256)(policy, a[:1], b), (len(a), b.shape[1]))

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(correctness, "_matmul", truncated)
    assert correctness.long_sums_are_whole(st.Policy.of("fp8")).passed is False


def test_an_integer_sum_that_overflows_fails(monkeypatch):
    def in_type(dtype):
        return lambda policy, a, b: (32 * a).astype(dtype) @ (32 * b).astype(dtype) / 32**2

    for dtype, passes in ((np.int64, True), (np.int32, False)):
        monkeypatch.setattr(correctness, "_matmul", in_type(dtype))
        assert correctness.long_sums_are_whole(INTEGERS).passed is passes


def test_a_widened_integer_gemm_fails(monkeypatch):
    assert correctness.gemms_are_narrow(INTEGERS).passed
    for dtype, passes in ((jnp.int8, True), (jnp.bfloat16, False)):
        products = jax.jit(lambda *xs, dtype=dtype: [x.astype(dtype) @ x.astype(dtype) for x in xs])
        monkeypatch.setattr(correctness, "_three_products", lambda policy, products=products: products)
        assert correctness.gemms_are_narrow(INTEGERS).passed is passes


def test_a_scale_that_rows_share_fails(monkeypatch):
    assert correctness.rows_are_independent(INTEGERS).passed
    monkeypatch.setattr(correctness, "_matmul", lambda policy, a, b: np.round(127 * a / a.max()) @ b * a.max() / 127)
    assert correctness.rows_are_independent(INTEGERS).passed is False


@pytest.mark.parametrize("last", [1.0, np.nan])
def test_training_that_stalls_or_diverges_fails(last, monkeypatch):
    monkeypatch.setattr(correctness, "_losses", {None: (2.0, 0.5), st.Policy.of("fp8"): (2.0, last)}.get)
    assert correctness.training_follows_float32(st.Policy.of("fp8")).passed is False


def test_the_check_starts_from_a_checkout_without_the_drivers_dependencies():
    absent = ["clu", "fsspec", "matplotlib", "ml_collections", "PIL", "qwix", "tensorflow_datasets"]
    absent.append("scaled_training.experiments")  # the name that only an install gives
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); import experiments.benchmarks.__main__"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=True, timeout=120)
