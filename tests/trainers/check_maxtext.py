"""Trains a toy model with MaxText 0.2.7: as it is, with our one line, and with two.

One run is saved without the line, resumed with it, and resumed without it again. Another stops and resumes with two.
"""

import contextlib
import tempfile
from pathlib import Path
from unittest import mock

import checking
import maxtext
from maxtext.common.metric_logger import MetricLogger
from maxtext.optimizers import optimizers
from maxtext.trainers.pre_train import train

import scaled_training as st

OFFLINE = """
    hardware=cpu skip_jax_distributed_system=true enable_goodput_recording=false monitor_goodput=false
    monitor_step_time_deviation=false enable_gcp_goodput_metrics=false enable_gcp_step_deviation_metrics=false
    enable_tensorboard=false managed_mldiagnostics_on_demand_profiling=false log_config=false
"""
# The data is one batch, which the model doesn't finish learning by heart at this rate. Near a loss of zero, FP8's
# noise would be a large part of what is left.
TOY = """
    base_emb_dim=64 base_mlp_dim=128 base_num_query_heads=4 base_num_kv_heads=4 head_dim=16 base_num_decoder_layers=2
    vocab_size=256 max_target_length=32 attention=dot_product dataset_type=synthetic per_device_batch_size=2
    ici_fsdp_parallelism=4 sharding_tolerance=0.5 gradient_accumulation_steps=2 learning_rate=1e-3
    learning_rate_schedule_steps=30 eval_interval=5 eval_steps=1 async_checkpointing=false
"""


def one_line():
    return mock.patch.object(train, "train_step", st.autoscale(train.train_step, policy=checking.POLICY))


@contextlib.contextmanager
def two_lines():
    get_optimizer = optimizers.get_optimizer

    def wrapped(*args, **kwargs):
        return st.optim.dynamic_rescale(get_optimizer(*args, **kwargs), checking.POLICY)

    with one_line(), mock.patch.object(optimizers, "get_optimizer", wrapped):
        yield


def run(folder, name, *options):
    """`train.main`, watched."""
    result, compile_step = {"losses": []}, train.aot_compile_step

    def watched(step, arguments, *args, prefix, **kwargs):
        if prefix == "train":
            result["fp8_matmuls"] = checking.fp8_matmuls(step.trace(*arguments))
        return compile_step(step, arguments, *args, prefix=prefix, **kwargs)

    def record(logger, metrics, step):
        if "learning/loss" in metrics["scalar"]:
            result["losses"].append(float(metrics["scalar"]["learning/loss"]))
        if "eval/avg_loss" in metrics["scalar"]:
            result["evaluation"] = float(metrics["scalar"]["eval/avg_loss"])

    config = Path(maxtext.__file__).with_name("configs") / "base.yml"
    places = [
        f"base_output_directory={folder}",
        f"run_name={name}",
        f"metrics_file={folder}/metrics",
        f"jax_cache_dir={folder}/cache",
    ]
    with (
        mock.patch.object(train, "aot_compile_step", watched),
        mock.patch.object(MetricLogger, "write_metrics_locally", record),
    ):
        train.main(["train", str(config), *OFFLINE.split(), *TOY.split(), *places, *options])
    return result


def main():
    with tempfile.TemporaryDirectory() as folder:
        untrained = run(folder, "pretrained", "steps=10")["losses"][0]
        start = f"load_parameters_path={folder}/pretrained/checkpoints/9/items"
        own = run(folder, "own", start, "steps=30")
        with one_line():
            one = run(folder, "one", start, "steps=30")
        with two_lines():
            two = run(folder, "two", start, "steps=30")
            halves = [run(folder, "resumed", start, f"steps={steps}")["losses"] for steps in (15, 30)]
        thirds = []
        for steps, line in ((10, contextlib.nullcontext), (20, one_line), (30, contextlib.nullcontext)):
            with line():
                thirds.append(run(folder, "switched", start, f"steps={steps}"))
    assert two["losses"][0] < 0.95 * untrained, "It didn't start from the checkpoint."
    assert halves[0] + halves[1] == two["losses"], "It didn't resume exactly."
    assert [bool(third["fp8_matmuls"]) for third in thirds] == [False, True, False]
    switched = thirds[1] | {"evaluation": thirds[2]["evaluation"]}
    switched["losses"] = [loss for third in thirds for loss in third["losses"]]
    assert len(switched["losses"]) == 30, "It didn't resume where it had stopped."
    checking.judge(own, {"one line": one, "two lines": two, "one line for steps 10 to 20": switched})


if __name__ == "__main__":
    main()
