"""What the training loop needs to know about a problem."""

import abc
import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from ml_collections import ConfigDict

import scaled_training as st

from ..config.fields import COMMON_FIELDS, Field, Fields, OnResume
from ..errors import Missing, UserError

PyTree = Any
Batch = Mapping[str, Any]  # Arrays with one row per example.

# Compiler options for a model's initialization, which runs once and takes longer to optimize than to run.
RUN_ONCE = {"xla_backend_optimization_level": 0}


class Aux(NamedTuple):
    """What `Task.loss` returns beside the loss."""

    metrics: Mapping[str, jax.Array]  # Scalars. `accuracy` is logged as `train_accuracy`.
    variables: PyTree = None  # The updated `variables`.


class Input(NamedTuple):
    """Something that a run reads, besides its config. A run refuses to go on once the digest has changed."""

    field: str  # The config's field that says where it is. That may change: the contents are what is compared.
    digest: str


@dataclasses.dataclass(frozen=True)
class Unread:
    """A float32 parameter that is still in its file. `read` may return it in a 16-bit type."""

    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]
    dtype = np.dtype(np.float32)


class Task(abc.ABC):
    """A model, its data and its optimizer, in plain float32. The loop adds precision, devices and the workdir.

    `params` are trained and quantized. `variables` is any other model state, such as batch statistics, or None.
    Everything must be a function of the config and the step alone: that is what makes a resumed run exact.
    A subclass's constructor loads the data and sets the attributes below. It raises `Missing` if an input is not there.
    """

    total_steps: int
    eval_every_steps: int
    data_fingerprint: str  # A digest of the data. A run refuses to resume on other data.
    evaluate_first = False  # Whether to evaluate before the first step too.
    keeps_best = False  # Whether to keep the checkpoint with the lowest `test_loss`, besides the last ones.
    uses_best = False  # Whether `finish`, `--predict` and `--evaluate` take that checkpoint, and not the last.
    speed_unit = "examples"  # Speed is logged as `<speed_unit>_per_second`,
    units_per_example = 1  # counting this many for each row of a batch.
    epochs_per_step: float | None = None  # If it is set, the log and the summary have the `epoch`.
    # Config fields of your own that may change when a run resumes.
    data_fields: tuple[str, ...] = ()  # Where the data is and how it is read. The examples are compared instead.
    resumable_fields: tuple[str, ...] = ()  # Any others. On a finished run, a change makes `finish` run again.
    frozen: tuple[str, ...] = ()  # Patterns of the parameters that aren't trained, as in a policy's overrides.
    needed_files: tuple[str, ...] = ("*",)  # Patterns of what `for_finished_run` and `for_export` read in the workdir.
    predictions_file = ""  # A name under which the workdir keeps what `predict` returns.

    def __init__(self, config: ConfigDict) -> None:
        self.config = config
        self.policy = None if config.policy == "none" else st.Policy.of(config.policy)

    @classmethod
    def config_fields(cls, config: ConfigDict) -> Fields:
        """The fields that the config must have, each with its check and with what a change to it means."""
        usual = {"num_epochs": OnResume.LENGTH, "num_steps": OnResume.LENGTH, "eval_every_steps": OnResume.FREE}
        return {**COMMON_FIELDS, **{name: Field(None, on_resume=x) for name, x in usual.items() if name in config}}

    @classmethod
    def fields_that_change(cls, config: ConfigDict, *kinds: OnResume) -> set[str]:
        """The names of the fields whose change on resuming is of one of these kinds."""
        meanings = dict.fromkeys(cls.resumable_fields, OnResume.EXPORT) | dict.fromkeys(cls.data_fields, OnResume.DATA)
        for name, field in cls.config_fields(config).items():
            if field.on_resume is not OnResume.FIXED:
                meanings[name] = field.on_resume
        return {name for name, kind in meanings.items() if kind in kinds}

    @classmethod  # noqa: B027
    def check_config(cls, config: ConfigDict) -> None:
        """Raises UserError for a bad value in the task's own fields. Loads nothing: sweeps call it for every run."""

    @classmethod
    def preview(cls, config: ConfigDict, count: int) -> str:
        """What `--preview` prints: the first `count` training examples, as the model sees them."""
        raise UserError(f"{cls.__name__} has no preview method, which --preview needs. It is for language models.")

    @classmethod
    def output_names(cls, config: ConfigDict) -> tuple[str, ...]:
        """The names that `start` and `finish` write, with a `/` after a folder's.

        A user's file that is in the way of one of these is refused before training. Otherwise it is found afterwards.
        """
        return ()

    def input_digests(self) -> dict[str, Input]:
        """What the run reads, by the name that a message should give it. Called on one process."""
        return {"data": Input("dataset", self.data_fingerprint)}

    @classmethod
    def for_export(cls, config: ConfigDict, workdir: Path) -> "Task":
        """The task on which `finish` runs again when the data of the finished run in `workdir` has gone.

        Its `input_digests` leave the data out. What its `finish` can't write or return stays as it was.
        """
        raise Missing(f"The dataset {config.dataset} is not there, and {cls.__name__} needs it. Put it back.")

    @classmethod
    def for_finished_run(cls, config: ConfigDict, workdir: Path, dataset: str | None) -> "Task":
        """The task that scores or applies the model of the run in `workdir`. It is never trained.

        For `--evaluate`, `eval_batches` is to yield all of `dataset`, or its test split if it has one. For `--predict`,
        `dataset` is None. An override can read what `start` wrote, so that neither needs the training data. This
        default calls the constructor, with `dataset` in place of the config's.
        """
        if dataset is not None:
            config = copy.deepcopy(config)
            config.dataset = dataset
        return cls(config)

    @abc.abstractmethod
    def init(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        """Returns float32 `params`, and `variables`. Keep no reference to them, so that the loop can free them."""

    def init_lazily(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        """As `init`, but a parameter may be an `Unread`, which the loop reads, shards and quantizes in turn."""
        return self.init(key)

    @abc.abstractmethod
    def optimizer(self) -> optax.GradientTransformation:
        """A plain Optax optimizer."""

    @abc.abstractmethod
    def train_batch(self, step: int) -> Mapping[str, np.ndarray]:
        """The `config.batch_size` examples of a step, counted from 0. Called ahead of time, from another thread."""

    @abc.abstractmethod
    def loss(self, params: PyTree, variables: PyTree, batch: Batch, key: jax.Array) -> tuple[jax.Array, Aux]:
        """The mean loss over a batch."""

    @abc.abstractmethod
    def eval_batches(self, batch_size: int) -> Iterator[Mapping[str, np.ndarray]]:
        """Every held-out example once. A batch may be short."""

    @abc.abstractmethod
    def evaluate(self, params: PyTree, variables: PyTree, batch: Batch) -> Mapping[str, jax.Array]:
        """Metrics with one value per example, `loss` among them. Their means are logged as `test_<name>`."""

    def derived_metrics(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """More metrics computed from the `test_*` means, under their full names."""
        return {}

    def start(self, workdir: Path) -> None:  # noqa: B027
        """Runs on one process before training starts or resumes, to write files that belong with the checkpoints.

        Here and in `finish`, `workdir` is a local draft of the run's folder. What is written there moves into the real
        one once the method has returned.
        """

    def finish(self, params: PyTree, variables: PyTree, workdir: Path) -> dict[str, Any]:
        """Runs on one process after the last step, with `params` as stored. Returns more fields for the summary."""
        return {}

    def predict(self, params: PyTree, variables: PyTree, input: str, workdir: Path) -> str:
        """Applies the trained model, with `params` as stored, to the argument of `--predict`. Returns what to print."""
        raise UserError(f"{type(self).__name__} has no predict method, which --predict needs. Define one.")

    def under_policy(self, fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
        """`fn` in the run's precision: it takes `params` as stored and returns plain arrays."""
        if self.policy is None:
            return fn
        scaled_fn = st.autoscale(fn, policy=self.policy)
        return lambda *args: st.asarray(scaled_fn(*args))
