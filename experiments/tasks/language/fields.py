"""Checks a language config's fields, without loading anything."""

from pathlib import Path

from ml_collections import ConfigDict

from ...config.loading import require
from ...errors import UserError
from ...workdir.buckets import absolute, as_path
from ...workdir.folder import read_config


def check_fields(config: ConfigDict) -> None:
    is_fine_tuning = "pretrained" in config
    for field, least in {"eval_every_steps": 1, "sequence_length": 1, "num_steps": 0}.items():
        if config[field] is not None or not is_fine_tuning:  # A fine-tune can take these from its data.
            require(config, field, at_least=least)
    for field in ("schedule_steps", "eval_tokens", "sample_tokens"):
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
    if config.prompt_field and config.text_field in ("", config.prompt_field):
        raise UserError("prompt_field names the question's field. Set text_field to the answer's, too.")
    if is_fine_tuning:
        _check_fine_tuning(config)
    else:
        _check_character_model(config)


def workdir_of(init_from: str) -> Path:
    source = absolute(as_path(init_from))
    return source.parent.parent if source.parent.name == "checkpoints" else source


def _check_character_model(config: ConfigDict) -> None:
    for field in ("features", "num_heads", "num_layers"):
        require(config, field, at_least=1)
    if config.features % config.num_heads:
        raise UserError(f"features is {config.features}. Make it a multiple of num_heads, {config.num_heads}.")


def _check_fine_tuning(config: ConfigDict) -> None:
    if not config.pretrained:
        raise UserError("pretrained is empty. Name a model, or use the shakespeare config to start afresh.")
    if config.num_steps is None:
        require(config, "num_epochs", above=0)
    elif config.num_epochs not in (None, 1):
        raise UserError(f"num_steps is {config.num_steps}, and num_epochs is {config.num_epochs}. Set only one.")
    require(config, "lora_rank", at_least=0)
    require(config, "lora_alpha", above=0)
    require(config, "export", one_of=("float32", "bfloat16", "fp8"))
    require(config, "export_checkpoint", one_of=("last", "best"))
    if config.lora_rank and config.init_from:
        workdir = workdir_of(config.init_from)
        source = read_config(workdir) or {}
        # The adapters are merged into `pretrained`, so they must have been trained on it.
        if any(source.get(field) != config[field] for field in ("pretrained", "lora_rank", "lora_alpha")):
            raise UserError(
                "With lora_rank, init_from must be a run with the same pretrained, lora_rank and lora_alpha. To adapt "
                f"another run's model, pass --config.pretrained={workdir / 'model'} instead."
            )
