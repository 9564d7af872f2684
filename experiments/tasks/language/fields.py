"""The fields of a language config, and the checks that take several of them. docs/language.md explains them."""

import dataclasses
from typing import Any

from ml_collections import ConfigDict

from ...config.fields import COMMON_FIELDS, Field, Fields, OnResume, not_empty, number, one_of, with_defaults
from ...errors import UserError
from ...workdir.saved_run import SavedRun


def _check_encoding(name: str, value: Any) -> None:
    try:
        "a".encode(value)
    except (LookupError, UnicodeError) as error:
        raise UserError(f"{name}={value!r} is unknown. Try utf-8 or cp1252.") from error


_FRACTION = number(at_least=0, below=1)

_LANGUAGE_FIELDS: Fields = {
    **with_defaults(COMMON_FIELDS, task="language", dataset="tiny_shakespeare"),
    "validation_dataset": Field("", on_resume=OnResume.DATA),
    "validation_fraction": Field(0.1, number(above=0, below=1)),
    "text_encoding": Field("utf-8", _check_encoding, OnResume.DATA),
    "text_field": Field("", on_resume=OnResume.DATA),
    "prompt_field": Field("", on_resume=OnResume.DATA),
    "skip_bad_records": Field(False, on_resume=OnResume.DATA),
    "sequence_length": Field(None, number(at_least=1), kind=int),  # None follows the data, here and below.
    "num_steps": Field(None, number(at_least=0), OnResume.LENGTH, kind=int),
    "schedule_steps": Field(0, number(at_least=0)),
    "warmup_fraction": Field(0.1, _FRACTION),
    "final_learning_rate_fraction": Field(0.1, number(at_least=0)),
    "b1": Field(0.9, _FRACTION),
    "b2": Field(0.99, _FRACTION),
    "weight_decay": Field(0.1, number(at_least=0)),
    "max_grad_norm": Field(1.0, number(at_least=0)),
    "dropout_rate": Field(0.0, _FRACTION),
    "remat": Field(False, on_resume=OnResume.FREE),
    "eval_every_steps": Field(None, number(at_least=1), OnResume.FREE, kind=int),
    "eval_tokens": Field(0, number(at_least=0)),
    "sample_prompt": Field("", on_resume=OnResume.EXPORT),
    "sample_tokens": Field(400, number(at_least=0), OnResume.EXPORT),
    "sample_temperature": Field(0.8, number(at_least=0), OnResume.EXPORT),
}

CHARACTER_FIELDS: Fields = {
    **with_defaults(_LANGUAGE_FIELDS, sequence_length=64, num_steps=1000, eval_every_steps=500),
    "features": Field(96, number(at_least=1)),
    "num_heads": Field(4, number(at_least=1)),
    "num_layers": Field(2, number(at_least=1)),
}

# Three of these have a `kind` only because their defaults have changed: see `migrations.with_earlier_defaults`.
FINE_TUNING_FIELDS: Fields = {
    **with_defaults(_LANGUAGE_FIELDS, policy="fp8", batch_size=2, eval_tokens=8192, sample_tokens=48),
    "learning_rate": dataclasses.replace(COMMON_FIELDS["learning_rate"], default=1e-4, kind=float),
    "pretrained": Field("", not_empty("Name a model, or use the shakespeare config to start afresh.")),
    "num_epochs": Field(1.0, number(above=0), OnResume.LENGTH, kind=float),
    "share_history": Field(True, kind=bool),
    "lora_rank": Field(0, number(at_least=0)),
    "lora_alpha": Field(32.0, number(above=0)),
    "export": Field("float32", one_of(["float32", "bfloat16", "fp8"]), OnResume.EXPORT),
    "export_checkpoint": Field("last", one_of(["last", "best"]), OnResume.EXPORT),
}


def check_together(config: ConfigDict) -> None:
    if config.prompt_field and config.text_field in ("", config.prompt_field):
        raise UserError("prompt_field names the question's field. Set text_field to the answer's, too.")
    if "pretrained" in config:
        _check_fine_tuning(config)
    elif config.features % config.num_heads:
        raise UserError(f"features is {config.features}. Make it a multiple of num_heads, {config.num_heads}.")


def _check_fine_tuning(config: ConfigDict) -> None:
    if config.num_steps is not None and config.num_epochs != 1:
        raise UserError(f"num_steps is {config.num_steps}, and num_epochs is {config.num_epochs}. Set only one.")
    if config.lora_rank and config.init_from:
        source = SavedRun.around(config.init_from)
        # The adapters are merged into `pretrained`, so they must have been trained on it.
        if any((source.config or {}).get(name) != config[name] for name in ("pretrained", "lora_rank", "lora_alpha")):
            raise UserError(
                "With lora_rank, init_from must be a run with the same pretrained, lora_rank and lora_alpha. To adapt "
                f"another run's model, pass --config.pretrained={source.workdir / 'model'} instead."
            )
