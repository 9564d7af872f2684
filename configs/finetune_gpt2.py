"""Fine-tunes a pretrained GPT-2 in FP8, and writes it to WORKDIR/model. Needs the `language` extra."""

from ml_collections import ConfigDict

from scaled_training.experiments.config.fields import new_config
from scaled_training.experiments.tasks.language.fields import FINE_TUNING_FIELDS


def get_config() -> ConfigDict:
    return new_config(FINE_TUNING_FIELDS, pretrained="distilbert/distilgpt2", learning_rate=5e-5)
