"""Next-token prediction, as a task for the training loop."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from ml_collections import ConfigDict

from ...config.fields import Fields
from ...errors import UserError
from ...processes import say
from ...workdir.files import write_text
from ...workdir.saved_run import SavedRun
from ..task import RUN_ONCE, Aux, Batch, Input, PyTree, Task, Unread
from .attention import has_fused_attention
from .data.corpus import Corpus
from .data.dataset import Dataset
from .data.examples import started
from .data.prepare import find_datasets, scoring_corpus, training_corpus
from .data.preview import preview
from .data.reading import Encoder
from .data.text import normalized
from .decoder import Adapters, Decoder
from .extra import needing_the_extra
from .fields import CHARACTER_FIELDS, FINE_TUNING_FIELDS, check_together
from .llama import LlamaArchitecture
from .lora import adapted_policy, base_patterns
from .loss import row_scores
from .model import Architecture
from .optimizer import adamw
from .sampling import CachedLogits, sample
from .tokenizer import VOCABULARY_FILE, CharacterTokenizer, Tokenizer

if TYPE_CHECKING:
    from .huggingface.pretrained import Pretrained

_LARGEST_LOG = 700  # exp of this still fits a float.
_PREDICTED_TOKENS = 64  # for a run that wrote no sample
_MOST_STEPS_BETWEEN_EVALUATIONS = 500


class LanguageTask(Task):
    """A pretrained model if the config has the field `pretrained`, and otherwise a GPT-2 on characters."""

    evaluate_first = True
    keeps_best = True
    speed_unit = "tokens"
    needed_files = (VOCABULARY_FILE, "summary.json", "model/*.json", "model/*.jinja", "model/*.model", "model/*.txt")

    data_fingerprint = ""  # Without the data.
    pretrained: "Pretrained | None" = None
    tokenizer: Tokenizer
    corpus: Corpus | None = None

    def __init__(self, config: ConfigDict) -> None:
        super().__init__(config)
        datasets = find_datasets(config)
        self._choose_model(datasets)
        if self.pretrained:  # before the data is tokenized, which may take long
            self.pretrained.check(self.abstract_params, config.export)
        corpus = training_corpus(datasets, self._encoder(), self.architecture.max_length, config)
        self._set_data(corpus, config.eval_tokens)
        self._set_length(corpus)
        if self.pretrained and self.adapters:
            self.pretrained.check_head_can_learn(corpus.learned_ids)
        self.is_chat = corpus.has_conversations
        prompt = config.sample_prompt
        self.prompt = self._encode_prompt(prompt, "sample_prompt") if prompt else corpus.validation.default_prompt()
        self.data_fingerprint = corpus.fingerprint()

    @classmethod
    def config_fields(cls, config: ConfigDict) -> Fields:
        return FINE_TUNING_FIELDS if "pretrained" in config else CHARACTER_FIELDS

    @classmethod
    def check_config(cls, config: ConfigDict) -> None:
        check_together(config)

    @classmethod
    def preview(cls, config: ConfigDict, count: int) -> str:
        task = cls.__new__(cls)
        Task.__init__(task, config)
        datasets = find_datasets(config)
        task._choose_model(datasets, with_weights=False)
        return preview(datasets[0], task._encoder(), task.architecture.max_length, config.sequence_length, count)

    @classmethod
    def output_names(cls, config: ConfigDict) -> tuple[str, ...]:
        names = ["model/" if "pretrained" in config else VOCABULARY_FILE]
        if "pretrained" in config and config.lora_rank:
            names.append("adapter/")
        if config.sample_tokens:
            names.append("sample.txt")
        return tuple(names)

    def input_digests(self) -> dict[str, Input]:
        inputs = super().input_digests() if self.data_fingerprint else {}
        if self.corpus and self.corpus.has_validation_files:
            field = "validation_dataset" if self.config.validation_dataset else "dataset"
            inputs["validation data"] = Input(field, self.corpus.validation_fingerprint())
        if self.pretrained:
            inputs |= {name: Input("pretrained", digest) for name, digest in self.pretrained.digests().items()}
        return inputs

    @classmethod
    def for_export(cls, config: ConfigDict, workdir: Path) -> Self:
        task = cls._without_data(config, workdir, uses_export=False)  # An export is made from the original.
        if task.pretrained:
            task.pretrained.check(task.abstract_params, config.export)
        prompt = config.sample_prompt  # The default one comes from the data.
        task.prompt = task._encode_prompt(prompt, "sample_prompt") if prompt else np.zeros(0, np.int32)
        return task

    @classmethod
    def for_finished_run(cls, config: ConfigDict, workdir: Path, dataset: str | None) -> Self:
        """It reads the workdir alone: neither the training data nor the original model need still be there."""
        task = cls._without_data(config, workdir, uses_export=(workdir / "model" / "config.json").exists())
        if dataset is not None:
            corpus = scoring_corpus(dataset, task._encoder(), task.architecture.max_length, config)
            task._set_data(corpus, eval_tokens=0)
        return task

    @classmethod
    def _without_data(cls, config: ConfigDict, workdir: Path, uses_export: bool) -> Self:
        task = cls.__new__(cls)
        Task.__init__(task, config)
        if "pretrained" in config:
            task._use_pretrained(str(workdir.resolve() / "model") if uses_export else config.pretrained)
        else:
            task._use_characters(CharacterTokenizer.load(workdir))
        summary = SavedRun(workdir).summary or {}
        task.is_chat = summary.get("chat", False)
        if uses_export and task.pretrained and "base_stop_ids" in summary:  # Data is to be read as in training.
            task.pretrained.tokenizer.stop_at(summary["base_stop_ids"])
        return task

    def _choose_model(self, datasets: Sequence[Dataset], with_weights: bool = True) -> None:
        config = self.config
        if "pretrained" in config:
            self._use_pretrained(config.pretrained, with_weights)
        elif config.init_from:  # Another run's embeddings only make sense with its numbering of the characters.
            self._use_characters(CharacterTokenizer.load(SavedRun.around(config.init_from).workdir))
        else:
            self._use_characters(CharacterTokenizer("".join(dataset.characters() for dataset in datasets)))

    def _use_pretrained(self, name: str, with_weights: bool = True) -> None:
        self.pretrained = _load_pretrained(name, with_weights)
        self.tokenizer = self.pretrained.tokenizer
        self.uses_best = self.config.export_checkpoint == "best"
        self._set_model(self.pretrained.architecture, self.config.lora_rank)

    def _use_characters(self, tokenizer: CharacterTokenizer) -> None:
        self.tokenizer = tokenizer
        self._set_model(_character_architecture(self.config, tokenizer.vocab_size), lora_rank=0)

    def _set_model(self, architecture: Architecture | LlamaArchitecture, lora_rank: int) -> None:
        config, self.architecture = self.config, architecture
        if config.sequence_length and config.sequence_length > self.architecture.max_length:
            raise UserError(
                f"sequence_length is {config.sequence_length}, but the model has only "
                f"{self.architecture.max_length} positions. Use that many or fewer."
            )
        self.adapters = Adapters(lora_rank, config.lora_alpha) if lora_rank else None
        if self.adapters:
            self.frozen = base_patterns(self.abstract_params)
            self.policy = self.policy and adapted_policy(self.policy, architecture.head_name)
        self.total_steps = config.num_steps or 0  # until there is data to train on
        has_16_bits = self.policy is not None and self.policy.activations.bits <= 16
        self.fuses_attention = has_16_bits and has_fused_attention(jax.local_devices()[0])

    @functools.cached_property
    def _abstract_model(self) -> tuple[nnx.GraphDef, nnx.State]:
        return nnx.split(nnx.eval_shape(lambda: self._model(jax.random.key(0))))

    @property
    def graphdef(self) -> nnx.GraphDef:
        return self._abstract_model[0]

    @property
    def abstract_params(self) -> nnx.State:
        return self._abstract_model[1]

    def _encoder(self) -> Encoder:
        if self.pretrained:
            return Encoder(self.tokenizer, self.pretrained.chat, bool(self.config.share_history))
        return Encoder(self.tokenizer)

    def _set_data(self, corpus: Corpus, eval_tokens: int) -> None:
        self.corpus, self._eval_tokens = corpus, eval_tokens
        self._check_id(corpus.largest_id)

    def _set_length(self, corpus: Corpus) -> None:
        config = self.config
        assert corpus.train
        self.units_per_example = corpus.train.sequence_length
        steps_per_epoch = corpus.train.rows_per_epoch / config.batch_size
        self.epochs_per_step = 1 / steps_per_epoch
        if config.num_steps is None:
            self.total_steps = math.ceil(config.num_epochs * steps_per_epoch)
        # After each epoch, but no more than ten times where epochs are short.
        usual_interval = math.ceil(max(steps_per_epoch, self.total_steps / 10))
        self.eval_every_steps = config.eval_every_steps or min(usual_interval, _MOST_STEPS_BETWEEN_EVALUATIONS)
        say(f"Steps: {self.total_steps:,}. Epochs: {self.total_steps / steps_per_epoch:.3g}.")

    def init(self, key: jax.Array) -> tuple[PyTree, None]:
        params, _ = self.init_lazily(key)
        return jax.tree.map(lambda x: jnp.asarray(x.read() if isinstance(x, Unread) else x, jnp.float32), params), None

    def init_lazily(self, key: jax.Array) -> tuple[PyTree, None]:
        kind = nnx.LoRAParam if self.pretrained else nnx.Param
        states = [self.pretrained.weights.unread(self.abstract_params)] if self.pretrained else []
        if self.adapters or not self.pretrained:
            states.append(jax.jit(lambda key: nnx.state(self._model(key), kind), compiler_options=RUN_ONCE)(key))
        return nnx.merge_state(*states), None

    def optimizer(self) -> optax.GradientTransformation:
        return adamw(self.config, self.total_steps)

    def train_batch(self, step: int) -> Mapping[str, np.ndarray]:
        assert self.corpus and self.corpus.train
        return self.corpus.train.train_batch(step, self.config.batch_size, self.config.seed)

    def loss(self, params: PyTree, variables: None, batch: Batch, key: jax.Array) -> tuple[jax.Array, Aux]:
        dropout_key = key if self.config.dropout_rate else None
        scores = row_scores(nnx.merge(self.graphdef, params), batch, dropout_key, fused=self.fuses_attention)
        return scores["loss"].mean(), Aux({})

    def eval_batches(self, batch_size: int) -> Iterator[dict[str, np.ndarray]]:
        assert self.corpus
        return self.corpus.validation.validation_batches(batch_size, self._eval_tokens)

    def evaluate(self, params: PyTree, variables: None, batch: Batch) -> Mapping[str, jax.Array]:
        return row_scores(nnx.merge(self.graphdef, params), batch, accuracy=True, fused=self.fuses_attention)

    def derived_metrics(self, metrics: Mapping[str, float]) -> dict[str, float]:
        loss = metrics["test_loss"]
        return {"test_perplexity": math.inf if loss > _LARGEST_LOG else math.exp(loss)}

    def start(self, workdir: Path) -> None:
        if isinstance(self.tokenizer, CharacterTokenizer):
            self.tokenizer.save(workdir)

    def finish(self, params: PyTree, variables: None, workdir: Path) -> dict[str, Any]:
        results: dict[str, Any] = {"chat": True} if self.is_chat else {}
        if self.pretrained:
            results["exported_loss"] = self._export(self.pretrained, params, workdir)
            if self.pretrained.chat.stop_ids != self.tokenizer.stop_ids:  # The export names one more.
                results["base_stop_ids"] = self.tokenizer.stop_ids
        if self.config.sample_tokens and len(self.prompt):
            tokens = self._continued(params, self.prompt, self.config.sample_tokens)
            write_text(workdir / "sample.txt", self.tokenizer.decode(tokens))
        return results

    def predict(self, params: PyTree, variables: None, input: str, workdir: Path) -> str:
        """The prompt and its continuation; or, after training on conversations, the reply to it."""
        prompt = self._encode_prompt(input, "--predict")
        tokens = self._continued(params, prompt, self.config.sample_tokens or _PREDICTED_TOKENS)
        return self.tokenizer.decode(tokens[len(prompt if self.is_chat else self.tokenizer.start_ids) :])

    def _export(self, pretrained: "Pretrained", params: PyTree, workdir: Path) -> float | None:
        """Writes the exports. Returns the validation loss of `model/`, unless the data has gone."""
        pretrained.export(params, workdir / "model", self.config.export, self.adapters)
        if self.adapters:
            pretrained.export_adapter(params, workdir / "adapter", self.adapters)
        if self.corpus is None:
            return None
        loss = pretrained.loss_of_export(workdir / "model", self.eval_batches(batch_size=1))
        say(f"The model as exported has a validation loss of {loss:.4f}.")
        return loss

    def _model(self, key: jax.Array) -> Decoder:
        options = {"dropout_rate": self.config.dropout_rate, "remat": self.config.remat, "adapters": self.adapters}
        return self.architecture.build(**options, rngs=nnx.Rngs(key))

    def _check_id(self, largest: int) -> None:
        if largest >= self.architecture.vocab_size:
            raise UserError(
                f"The tokenizer gave the id {largest}, but the model has only {self.architecture.vocab_size} "
                "embeddings. Use the tokenizer that the model was trained with."
            )

    def _encode_prompt(self, text: str, source: str) -> np.ndarray:
        try:
            if self.is_chat and self.pretrained:
                prompt = self.pretrained.chat.prompt(normalized(text))
            else:
                prompt = started(self.tokenizer.encode(normalized(text)), self.tokenizer)
            if not len(prompt):
                raise UserError("The prompt is empty. Give some text to continue.")
            self._check_id(prompt.max())
        except UserError as error:
            raise UserError(f"{source}: {error}") from error
        return prompt

    def _continued(self, params: PyTree, prompt: np.ndarray, num_tokens: int) -> list[int]:
        stop_ids = self.pretrained.chat.stop_ids if self.pretrained else ()
        tokens = sample(
            CachedLogits(self.graphdef, params, self.under_policy, self.tokenizer.vocab_size),
            prompt.tolist(),
            num_tokens=num_tokens,
            context_length=self.architecture.max_length,
            temperature=self.config.sample_temperature,
            seed=self.config.seed,
            stop=stop_ids,
        )
        return tokens[:-1] if len(tokens) > len(prompt) and tokens[-1] in stop_ids else tokens


def _character_architecture(config: ConfigDict, vocab_size: int) -> Architecture:
    return Architecture(
        vocab_size=vocab_size,
        max_length=config.sequence_length,
        features=config.features,
        mlp_features=4 * config.features,
        num_heads=config.num_heads,
        num_layers=config.num_layers,
    )


def _load_pretrained(name: str, with_weights: bool = True) -> "Pretrained":
    with needing_the_extra("Pretrained models"):
        from .huggingface.pretrained import Pretrained
    return Pretrained(name, with_weights=with_weights)
