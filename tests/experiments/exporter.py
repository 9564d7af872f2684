"""A config with a task of a user's own, which runs in a moment: it reads data and a base, and exports a folder."""

import hashlib
import json
from pathlib import Path

import numpy as np
import optax

from scaled_training.configs import default
from scaled_training.experiments import Aux, Input, Missing, Task, load_params


def read(path):
    if not Path(path).exists():
        raise Missing(f"{path} does not exist.")
    return Path(path).read_text()


class Exporter(Task):
    eval_every_steps = 0
    resumable_fields = ("shards",)
    needed_files = ("kept.txt",)
    predictions_file = "predictions.csv"

    def __init__(self, config, has_data=True):
        super().__init__(config)
        self.base, self.data = read(config.base), read(config.dataset) if has_data else None
        self.total_steps = 2 * config.num_epochs
        self.data_fingerprint = hashlib.sha256(str(self.data).encode()).hexdigest()

    @classmethod
    def for_export(cls, config, workdir):
        return cls(config, has_data=False)

    @classmethod
    def for_finished_run(cls, config, workdir, dataset):
        assert (workdir / "kept.txt").read_text() == "from the start"
        return cls(config, has_data=False)

    @classmethod
    def output_names(cls, config):
        return ("kept.txt", "model/", "sample.txt")

    def input_digests(self):
        base = {"base model": Input("base", hashlib.sha256(self.base.encode()).hexdigest())}
        return base | (super().input_digests() if self.data else {})

    def init(self, key):
        return {"w": np.zeros(1, np.float32)}, None

    def optimizer(self):
        return optax.sgd(1.0)

    def train_batch(self, step):
        return {"x": np.full((self.config.batch_size, 1), np.nan if step >= 100 else -1, np.float32)}

    def loss(self, params, variables, batch, key):
        return (batch["x"] @ params["w"]).mean(), Aux({})  # Each step adds 1 to the weight.

    def eval_batches(self, batch_size):
        yield self.train_batch(0)

    def evaluate(self, params, variables, batch):
        return {"loss": batch["x"] @ params["w"]}

    def start(self, workdir):
        (workdir / "kept.txt").write_text("from the start")

    def finish(self, params, variables, workdir):
        assert (workdir / "kept.txt").exists() and (workdir / "metrics.jsonl").exists()
        if (workdir / "checkpoints").exists():  # Not in a bucket.
            assert load_params(workdir, step=self.total_steps)["w"] == params["w"]
        shards = self.config.shards
        text = json.dumps({"weight": int(params["w"][0]), "base": self.base, "shards": shards})
        (workdir / "model").mkdir()
        for name in ("config.json", *(f"part-{number}-of-{shards}" for number in range(shards))):
            (workdir / "model" / name).write_text(text)
        (workdir / "sample.txt").write_text(text)
        return {"shards": shards}

    def predict(self, params, variables, input, workdir):
        return str(int(params["w"][0]))


def get_config():
    config = default.get_config()
    with config.unlocked():
        config.base, config.shards = "base.txt", 1
    config.task, config.dataset, config.policy, config.num_epochs = Exporter, "data.txt", "none", 1
    config.batch_size, config.keep_checkpoints = 4, 1
    return config
