"""Trains a toy Llama with Tunix 0.1.8's `PeftTrainer`, as it is, with our one line, and with two."""

import tempfile

import checking
import jax
import numpy as np
import optax
from flax import nnx
from tunix.models.llama3 import model as llama
from tunix.sft import checkpoint_manager, peft_trainer, utils

import scaled_training as st

TOY = llama.ModelConfig(
    num_layers=2, vocab_size=256, embed_dim=64, hidden_dim=128, num_heads=4, head_dim=16, num_kv_heads=4,
    rope_theta=10_000, norm_eps=1e-5,
)  # fmt: skip
BATCHES = [{"tokens": tokens} for tokens in np.random.default_rng(0).integers(1, 256, (2, 8, 32))]


class OneLine(peft_trainer.PeftTrainer):
    def create_train_step_fn(self):
        return st.autoscale(super().create_train_step_fn(), policy=checking.POLICY)


class TwoLines(OneLine):
    def __init__(self, model, optimizer, config):
        super().__init__(model, st.optim.dynamic_rescale(optimizer, checking.POLICY), config)


def model_inputs(batch):
    mask = batch["tokens"] > 0
    return {
        "input_tokens": batch["tokens"],
        "input_mask": mask,
        "positions": utils.build_positions_from_mask(mask),
        "attention_mask": utils.make_causal_attn_mask(mask),
    }


def run(trainer_type, steps, load=None, save=None):
    model = llama.Llama3(TOY, rngs=nnx.Rngs(0))
    if load:
        checkpoint_manager.CheckpointManager(load).maybe_restore(model)
    config = peft_trainer.TrainingConfig(
        eval_every_n_steps=5, max_steps=steps, gradient_accumulation_steps=2, checkpoint_root_directory=save
    )
    trainer = trainer_type(model, optax.adamw(1e-3), config).with_gen_model_input_fn(model_inputs)
    arguments = model, trainer.optimizer, trainer.grad_accumulator, BATCHES[0], True
    products = checking.fp8_matmuls(nnx.jit(trainer.create_train_step_fn()).trace(*arguments))
    trainer.train(BATCHES * steps, BATCHES)
    losses, evaluations = (trainer.metrics_logger.get_metric_history("", "loss", mode) for mode in ("train", "eval"))
    return {"losses": losses, "evaluation": evaluations[-1], "fp8_matmuls": products}


def main():
    mesh = jax.make_mesh((4, 1), ("fsdp", "tp"), (jax.sharding.AxisType.Auto,) * 2)
    with tempfile.TemporaryDirectory() as folder, mesh, jax.set_mesh(mesh):
        untrained = run(peft_trainer.PeftTrainer, 10, save=f"{folder}/pretrained")["losses"][0]
        own = run(peft_trainer.PeftTrainer, 20, load=f"{folder}/pretrained")
        one = run(OneLine, 20, load=f"{folder}/pretrained", save=f"{folder}/one")
        two = run(TwoLines, 20, load=f"{folder}/pretrained", save=f"{folder}/two")
    assert two["losses"][0] < 0.95 * untrained, "It didn't start from the checkpoint."
    checking.judge(own, {"one line": one, "two lines": two})


if __name__ == "__main__":
    main()
