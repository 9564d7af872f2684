"""The fields of an image config. docs/experiments.md explains them."""

from collections.abc import Callable
from typing import Any

import optax
from ml_collections import ConfigDict

from ...config.fields import COMMON_FIELDS, Field, Fields, OnResume, number, one_of
from ...errors import UserError
from .models import MODELS

OPTIMIZERS: dict[str, Callable[[ConfigDict], optax.GradientTransformation]] = {
    "sgd": lambda config: optax.sgd(config.learning_rate, config.momentum or None),
    "adam": lambda config: optax.adam(config.learning_rate),
    "adamw": lambda config: optax.adamw(config.learning_rate),
}


def _check_optimizer(name: str, value: Any) -> None:
    if isinstance(value, optax.GradientTransformation):
        raise UserError(
            "config.optimizer is an optimizer, which would ignore learning_rate. "
            "Give a function that makes one from it, such as optax.adam or lambda rate: optax.adam(rate, b1=0.8)."
        )
    one_of(OPTIMIZERS, or_else=Callable)(name, value)


def _check_bit_depth(name: str, value: Any) -> None:
    if value not in (0, *range(8, 17)):
        raise UserError(f"{name} is {value!r}. Set it to the number of bits that 16-bit files use, from 8 to 16.")


IMAGE_FIELDS: Fields = {
    **COMMON_FIELDS,
    "model": Field("cnn", one_of(MODELS, or_else=Callable), kind=object),
    "model_args": Field({}),
    "optimizer": Field("sgd", _check_optimizer, kind=object),
    "momentum": Field(0.9, number(at_least=0, below=1)),
    "num_epochs": Field(5, number(at_least=1), OnResume.LENGTH),
    "image_size": Field(0, number(at_least=0)),
    "bit_depth": Field(0, _check_bit_depth, OnResume.DATA),
    "validation_fraction": Field(0.1, number(at_least=0, below=1)),
    "label_column": Field("", on_resume=OnResume.DATA, kind=object),
}
