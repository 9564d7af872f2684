"""Next-token prediction, as a task for the training loop."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from ml_collections import ConfigDict

import scaled_training as st
from scaled_training.core.paths import path_of
from scaled_training.transform.compat import RUN_ONCE

from ...config.loading import require
from ...errors import UserError
from ...training.state import Unread
from ...workdir.buckets import absolute, as_path
from ...workdir.files import write_text
from ...workdir.folder import read_config, read_summary
from ..task import Aux, Batch, Input, PyTree, Task
from .dataset import Dataset
from .decoder import Adapters, Decoder
from .llama import LlamaArchitecture
from .loss import row_scores
from .model import Architecture
from .sampling import CachedLogits, sample
from .text import normalized
from .tokenizer import VOCABULARY_FILE, CharacterTokenizer, Tokenizer

if TYPE_CHECKING:
    from .huggingface import Pretrained

_LARGEST_LOG = 700  # exp of this still fits a float.
_PREDICTED_TOKENS = 64  # for a run that wrote no sample


class LanguageTask(Task):
    """A pretrained model if the config has the field `pretrained`, and otherwise a GPT-2 on characters."""

    evaluate_first = True
    speed_unit = "tokens"
    # How a file is read may change, as the tokens are compared.
    resumable_fields = (
        "text_encoding",
        "text_field",
        "remat",
        "export",
        "sample_prompt",
        "sample_temperature",
        "sample_tokens",
    )

    needed_files = (VOCABULARY_FILE, "summary.json", "model/*.json", "model/*.jinja", "model/*.model", "model/*.txt")

    data_fingerprint = ""  # Without the data.
    pretrained: "Pretrained | None" = None
    tokenizer: Tokenizer

    def __init__(self, config: ConfigDict) -> None:
        super().__init__(config)
        dataset = Dataset(config.dataset, config)
        if "pretrained" in config:
            self._use_pretrained(config.pretrained)
        elif config.init_from:  # Another run's embeddings only make sense with its numbering of the characters.
            self._use_characters(CharacterTokenizer.load(_workdir_of(config.init_from)))
        else:
            self._use_characters(CharacterTokenizer(dataset.text()))
        self._set_data(dataset, config.validation_fraction, config.eval_tokens)
        if self.pretrained:
            self.pretrained.check(self.abstract_params, config.export)
        self.is_chat = dataset.has_conversations
        prompt = config.sample_prompt
        self.prompt = self._encode_prompt(prompt, "sample_prompt") if prompt else self.corpus.default_prompt()
        self.data_fingerprint = self.corpus.fingerprint()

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
        if self.pretrained:
            inputs["base model"] = Input("pretrained", self.pretrained.fingerprint())
        return inputs

    @classmethod
    def for_export(cls, config: ConfigDict, workdir: Path) -> Self:
        task = cls.for_finished_run(config, workdir, None)
        if "pretrained" in config:  # An export is made from the original, and not from the export before it.
            task._use_pretrained(config.pretrained)
            assert task.pretrained
            task.pretrained.check(task.abstract_params, config.export)
        prompt = config.sample_prompt  # The default one comes from the data.
        task.prompt = task._encode_prompt(prompt, "sample_prompt") if prompt else np.zeros(0, np.int32)
        return task

    @classmethod
    def for_finished_run(cls, config: ConfigDict, workdir: Path, dataset: str | None) -> Self:
        """It reads the workdir alone: neither the training data nor the original model need still be there."""
        task = cls.__new__(cls)
        Task.__init__(task, config)
        if "pretrained" in config:
            exported = workdir.resolve() / "model"
            task._use_pretrained(str(exported) if (exported / "config.json").exists() else config.pretrained)
        else:
            task._use_characters(CharacterTokenizer.load(workdir))
        task.is_chat = (read_summary(workdir) or {}).get("chat", False)
        if dataset is not None:
            task._set_data(Dataset(dataset, config), validation_fraction=1, eval_tokens=0)
        return task

    def _use_pretrained(self, name: str) -> None:
        self.pretrained = _load_pretrained(name)
        self.tokenizer = self.pretrained.tokenizer
        self._set_model(self.pretrained.architecture, self.config.lora_rank)

    def _use_characters(self, tokenizer: CharacterTokenizer) -> None:
        self.tokenizer = tokenizer
        self._set_model(_character_architecture(self.config, tokenizer.vocab_size), lora_rank=0)

    def _set_model(self, architecture: Architecture | LlamaArchitecture, lora_rank: int) -> None:
        config, self.architecture = self.config, architecture
        if config.sequence_length > self.architecture.max_length:
            raise UserError(
                f"sequence_length is {config.sequence_length}, but the model has only "
                f"{self.architecture.max_length} positions. Use that many or fewer."
            )
        self.adapters = Adapters(lora_rank, config.lora_alpha) if lora_rank else None
        self.graphdef, self.abstract_params = nnx.split(nnx.eval_shape(lambda: self._model(jax.random.key(0))))
        if self.adapters:
            self.frozen = _base_patterns(self.abstract_params)
            self.policy = self.policy and _adapted(self.policy, architecture.head_name)
        self.total_steps = config.num_steps
        self.eval_every_steps = config.eval_every_steps
        self.units_per_example = config.sequence_length

    def _set_data(self, dataset: Dataset, validation_fraction: float, eval_tokens: int) -> None:
        self.corpus = dataset.rows(self.tokenizer, self.pretrained, validation_fraction)
        self._eval_tokens = eval_tokens
        self._check_id(self.corpus.largest_id())

    @classmethod
    def check_config(cls, config: ConfigDict) -> None:
        for field in ("eval_every_steps", "sequence_length"):
            require(config, field, at_least=1)
        for field in ("num_steps", "schedule_steps", "eval_tokens", "sample_tokens"):
            require(config, field, at_least=0)
        for field in ("weight_decay", "max_grad_norm", "final_learning_rate_fraction", "sample_temperature"):
            require(config, field, at_least=0)
        for field in ("b1", "b2", "dropout_rate", "warmup_fraction"):
            require(config, field, at_least=0, below=1)
        require(config, "validation_fraction", above=0, below=1)
        try:
            "a".encode(config.text_encoding)
        except (LookupError, UnicodeError) as error:
            raise UserError(f"text_encoding={config.text_encoding!r} is unknown. Try utf-8 or cp1252.") from error
        if "pretrained" in config:
            if not config.pretrained:
                raise UserError("pretrained is empty. Name a model, or use the shakespeare config to start afresh.")
            _check_fine_tuning(config)
            return
        for field in ("features", "num_heads", "num_layers"):
            require(config, field, at_least=1)
        if config.features % config.num_heads:
            raise UserError(f"features is {config.features}. Make it a multiple of num_heads, {config.num_heads}.")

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
        config = self.config
        adamw = optax.adamw(
            learning_rate_schedule(config),
            b1=config.b1,
            b2=config.b2,
            weight_decay=config.weight_decay,
            mask=functools.partial(jax.tree.map_with_path, _decays),
        )
        return optax.chain(optax.clip_by_global_norm(config.max_grad_norm), adamw) if config.max_grad_norm else adamw

    def train_batch(self, step: int) -> Mapping[str, np.ndarray]:
        return self.corpus.train_batch(step, self.config.batch_size, self.config.seed)

    def loss(self, params: PyTree, variables: None, batch: Batch, key: jax.Array) -> tuple[jax.Array, Aux]:
        scores = row_scores(nnx.merge(self.graphdef, params), batch, key if self.config.dropout_rate else None)
        return scores["loss"].mean(), Aux({})

    def eval_batches(self, batch_size: int) -> Iterator[Mapping[str, np.ndarray]]:
        return self.corpus.validation_batches(batch_size, self._eval_tokens)

    def evaluate(self, params: PyTree, variables: None, batch: Batch) -> Mapping[str, jax.Array]:
        return row_scores(nnx.merge(self.graphdef, params), batch, accuracy=True)

    def derived_metrics(self, metrics: Mapping[str, float]) -> dict[str, float]:
        loss = metrics["test_loss"]
        return {"test_perplexity": math.inf if loss > _LARGEST_LOG else math.exp(loss)}

    def start(self, workdir: Path) -> None:
        if isinstance(self.tokenizer, CharacterTokenizer):
            self.tokenizer.save(workdir)

    def finish(self, params: PyTree, variables: None, workdir: Path) -> dict[str, Any]:
        if self.pretrained:
            self.pretrained.export(params, workdir / "model", self.config.export, self.adapters)
            if self.adapters:
                self.pretrained.export_adapter(params, workdir / "adapter", self.adapters)
        if self.config.sample_tokens and len(self.prompt):
            tokens = self._continued(params, self.prompt, self.config.sample_tokens)
            write_text(workdir / "sample.txt", self.tokenizer.decode(tokens))
        return {"chat": True} if self.is_chat else {}

    def predict(self, params: PyTree, variables: None, input: str, workdir: Path) -> str:
        """The prompt and its continuation; or, after training on conversations, the reply to it."""
        prompt = self._encode_prompt(input, "--predict")
        tokens = self._continued(params, prompt, self.config.sample_tokens or _PREDICTED_TOKENS)
        return self.tokenizer.decode(tokens[len(prompt if self.is_chat else self.tokenizer.start_ids) :])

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
                prompt = np.array([*self.tokenizer.start_ids, *self.tokenizer.encode(normalized(text))], np.int32)
            if not len(prompt):
                raise UserError("The prompt is empty. Give some text to continue.")
            self._check_id(prompt.max())
        except UserError as error:
            raise UserError(f"{source}: {error}") from error
        return prompt

    def _continued(self, params: PyTree, prompt: np.ndarray, num_tokens: int) -> list[int]:
        tokens = sample(
            CachedLogits(self.graphdef, params, self.under_policy, self.tokenizer.vocab_size),
            prompt.tolist(),
            num_tokens=num_tokens,
            context_length=self.architecture.max_length,
            temperature=self.config.sample_temperature,
            seed=self.config.seed,
            stop=self.tokenizer.stop_ids,
        )
        return tokens[:-1] if len(tokens) > len(prompt) and tokens[-1] in self.tokenizer.stop_ids else tokens


def _base_patterns(params: nnx.State) -> tuple[str, ...]:
    """Patterns for every parameter that is not an adapter's."""
    return tuple(sorted({str(path[-1]) for path, x in nnx.to_flat_state(params) if not isinstance(x, nnx.LoRAParam)}))


def _adapted(policy: st.Policy, head: str) -> st.Policy:
    """Spares the adapters' products and the frozen head from 8 bits. The user's own overrides still win.

    A head is multiplied in 16 bits anyway, and an adapter's products are too thin to gain from fewer.
    """
    spared = {head: st.Policy.of("fp16")} if policy.frozen.bits <= 8 else {}
    if policy.operands.bits <= 8:
        stored = {field: getattr(policy, field) for field in ("first_moment", "second_moment")}
        spared["lora"] = dataclasses.replace(st.Policy.of("bf16"), params=st.Format(jnp.float16), **stored)
    return dataclasses.replace(policy, overrides=(*spared.items(), *policy.overrides))


def _decays(keys: Any, leaf: Any) -> bool:
    """Biases and norms don't. Their names tell them, as stacked layers make matrices of them."""
    return leaf.ndim > 1 and path_of(keys)[-1] not in ("bias", "scale")


def _check_fine_tuning(config: ConfigDict) -> None:
    require(config, "lora_rank", at_least=0)
    require(config, "lora_alpha", above=0)
    require(config, "export", one_of=("float32", "bfloat16", "fp8"))
    if config.lora_rank and config.init_from:
        workdir = _workdir_of(config.init_from)
        source = read_config(workdir) or {}
        # The adapters are merged into `pretrained`, so they must have been trained on it.
        if any(source.get(field) != config.get(field) for field in ("pretrained", "lora_rank", "lora_alpha")):
            raise UserError(
                "With lora_rank, init_from must be a run with the same pretrained, lora_rank and lora_alpha. To adapt "
                f"another run's model, pass --config.pretrained={workdir / 'model'} instead."
            )


def learning_rate_schedule(config: ConfigDict) -> optax.Schedule:
    """A linear warm-up whose first step already learns, then a cosine that ends with the schedule or the run."""
    length = max(1, config.schedule_steps or config.num_steps)
    warmup_steps = int(config.warmup_fraction * length)
    return optax.warmup_cosine_decay_schedule(
        init_value=config.learning_rate / (warmup_steps + 1),
        peak_value=config.learning_rate,
        warmup_steps=warmup_steps,
        decay_steps=length,
        end_value=config.learning_rate * config.final_learning_rate_fraction,
    )


def _character_architecture(config: ConfigDict, vocab_size: int) -> Architecture:
    return Architecture(
        vocab_size=vocab_size,
        max_length=config.sequence_length,
        features=config.features,
        mlp_features=4 * config.features,
        num_heads=config.num_heads,
        num_layers=config.num_layers,
    )


def _workdir_of(init_from: str) -> Path:
    source = absolute(as_path(init_from))
    return source.parent.parent if source.parent.name == "checkpoints" else source


def _load_pretrained(name: str) -> "Pretrained":
    try:
        from .huggingface import Pretrained
    except ModuleNotFoundError as error:
        raise UserError(f"Pretrained models need {error.name}: pip install 'scaled-training[language]'") from error
    return Pretrained(name)
