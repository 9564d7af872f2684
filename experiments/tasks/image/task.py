"""Image classification as a task of the training loop."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from ml_collections import ConfigDict

from ...config.fields import Fields
from ...errors import UserError, needs_config
from ...processes import say
from ...workdir.files import to_csv, to_json
from ..readers.listing import walk, warn_of_skipped
from ..task import Aux, Batch, Input, PyTree, Task
from .classifier import Classifier, check_model_args
from .data.image_files import is_image, read_images
from .data.images import ImageData, Options, Split
from .data.load import load_held_out, load_images, locate
from .fields import IMAGE_FIELDS, OPTIMIZERS
from .inputs import FILE, Inputs
from .models import MODELS


class ImageTask(Task):
    needed_files = (FILE,)
    predictions_file = "predictions.csv"

    held_out: Split

    @classmethod
    def config_fields(cls, config: ConfigDict) -> Fields:
        return IMAGE_FIELDS

    @classmethod
    def check_config(cls, config: ConfigDict) -> None:
        if not isinstance(_model(config), nn.Module | nnx.Module):
            check_model_args(_model(config), config.model_args)
        locate(config.dataset)

    def __init__(self, config: ConfigDict) -> None:
        super().__init__(config)
        self.data = data = _training_data(config)
        if config.batch_size > len(data.train):
            raise UserError(
                f"batch_size is {config.batch_size}, with only {len(data.train)} training images. Lower it."
            )
        if config.model == "cnn" and min(data.image_shape[:2]) < 4:
            raise UserError("The CNN needs images of at least 4x4 pixels. Use --config.model=mlp.")
        self.steps_per_epoch = self.eval_every_steps = len(data.train) // config.batch_size
        self.total_steps = config.num_epochs * self.steps_per_epoch
        self.data_fingerprint = data.fingerprint()
        self.held_out = data.test
        self._expect(Inputs.of(data, config.bit_depth))

    @classmethod
    def output_names(cls, config: ConfigDict) -> tuple[str, ...]:
        return (FILE,)

    def input_digests(self) -> dict[str, Input]:
        names = hashlib.sha256(to_json(self.inputs.class_names).encode()).hexdigest()
        return super().input_digests() | {"data's class names": Input("dataset", names)}

    @classmethod
    def for_finished_run(cls, config: ConfigDict, workdir: Path, dataset: str | None) -> "ImageTask":
        if isinstance(config.model, str) and config.model not in MODELS:
            raise needs_config("model", config.model)
        inputs = Inputs.load(workdir) if (workdir / FILE).exists() else Inputs.of(_training_data(config), 0)
        config.bit_depth = config.bit_depth or inputs.bit_depth
        with config.ignore_type():
            config.optimizer = "sgd"  # Never used. The run's own may be a function that config.json only names.
        task = cls.__new__(cls)
        Task.__init__(task, config)
        if dataset is None:
            task._expect(inputs.for_pixels(255, "image files"))
            return task
        alike = dataclasses.replace(_options(config), image_shape=inputs.image_shape, class_names=inputs.class_names)
        task.held_out = split = inputs.numbered(load_held_out(dataset, alike))
        say(f"Scoring {len(split):,} images from {split.images_source}.")
        task._expect(inputs.for_pixels(split.largest_pixel(), split.images_source))
        return task

    def _expect(self, inputs: Inputs) -> None:
        self.inputs = inputs
        facts = {"num_classes": len(inputs.class_names), "image_shape": inputs.image_shape}
        self.classifier = Classifier(_model(self.config), self.config.model_args.to_dict(), **facts)

    def init(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        images, num_classes = jnp.zeros((1, *self.inputs.image_shape)), len(self.inputs.class_names)
        params, variables = self.classifier.init(key, images)
        logits, _ = jax.eval_shape(self.classifier, params, variables, images)
        shape: tuple[int, ...] = getattr(logits, "shape", ())
        if len(shape) != 2 or shape[1] < num_classes:
            raise UserError(
                f"For one image the model returns {shape or type(logits).__name__}. "
                f"It must return logits of shape (1, {num_classes}), one for each class."
            )
        return params, variables

    def optimizer(self) -> optax.GradientTransformation:
        if callable(self.config.optimizer):
            return self.config.optimizer(self.config.learning_rate)
        return OPTIMIZERS[self.config.optimizer](self.config)

    def train_batch(self, step: int) -> dict[str, np.ndarray]:
        epoch, position = divmod(step, self.steps_per_epoch)
        size = self.config.batch_size
        return self.data.train[_shuffled(len(self.data.train), self.config.seed, epoch)[position * size :][:size]]

    def loss(self, params: PyTree, variables: PyTree, batch: Batch, key: jax.Array) -> tuple[jax.Array, Aux]:
        logits, variables = self.classifier(params, variables, self._pixels(batch), key)
        means = {name: values.mean() for name, values in _scores(logits, batch["label"]).items()}
        return means.pop("loss"), Aux(means, variables)

    def eval_batches(self, batch_size: int) -> Iterator[dict[str, np.ndarray]]:
        return (self.held_out[start : start + batch_size] for start in range(0, len(self.held_out), batch_size))

    def evaluate(self, params: PyTree, variables: PyTree, batch: Batch) -> dict[str, jax.Array]:
        logits, _ = self.classifier(params, variables, self._pixels(batch))
        return _scores(logits, batch["label"])

    def start(self, workdir: Path) -> None:
        self.inputs.save(workdir)

    def finish(self, params: PyTree, variables: PyTree, workdir: Path) -> dict[str, Any]:
        return {"pixel_divisor": self.inputs.pixel_divisor}

    def predict(self, params: PyTree, variables: PyTree, input: str, workdir: Path) -> str:
        """Labels an image file, or those in a folder and below it, as CSV."""
        paths, names = _image_files(input), self.inputs.class_names
        logits_of = jax.jit(self.under_policy(lambda p, v, batch: self.classifier(p, v, self._pixels(batch))[0]))
        size = min(len(paths), self.config.batch_size // self.config.accumulation_steps)
        rows: list[tuple[Any, ...]] = [("file", "label", "probability")]
        for start in range(0, len(paths), size):
            images = read_images(paths[start : start + size], self.inputs.image_shape, self.config.bit_depth, input)
            logits = logits_of(params, variables, {"image": images[np.arange(size) % len(images)]})
            probabilities = np.asarray(jax.nn.softmax(logits[:, : len(names)].astype(jnp.float32)))
            for path, row in zip(paths[start : start + size], probabilities, strict=False):
                rows.append((str(path), names[row.argmax()], round(float(row.max()), 4)))
        table = to_csv(rows).encode(errors="backslashreplace").decode()  # A file's name need not be UTF-8.
        return table.removesuffix("\r\n").replace("\r\n", "\n")

    def _pixels(self, batch: Batch) -> jax.Array:
        return batch["image"].astype(jnp.float32) / self.inputs.pixel_divisor


def _options(config: ConfigDict) -> Options:
    return Options(config.label_column, config.image_size, config.validation_fraction, config.bit_depth)


def _training_data(config: ConfigDict) -> ImageData:
    data = load_images(config.dataset, _options(config))
    say(f"Data: {data}")
    if config.image_size and not data.train.class_names:
        say("image_size applies to image files alone, so these images keep their size.")
    return data


def _image_files(input: str) -> list[Path]:
    path = Path(input).expanduser()
    if path.is_file():
        return [path]
    files = list(walk(path)) if path.is_dir() else []
    if not any(map(is_image, files)):
        problem = "holds no image files" if path.is_dir() else "does not exist"
        raise UserError(f"{input} {problem}. Give --predict an image file, or a folder of them.")
    warn_of_skipped([file for file in files if not is_image(file)])
    return list(filter(is_image, files))


def _model(config: ConfigDict) -> Any:
    return MODELS[config.model] if isinstance(config.model, str) else config.model


def _scores(logits: jax.Array, labels: jax.Array) -> dict[str, jax.Array]:
    return {
        "loss": optax.softmax_cross_entropy_with_integer_labels(logits, labels),
        "accuracy": logits.argmax(axis=-1) == labels,
    }


@functools.lru_cache(maxsize=1)
def _shuffled(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)
