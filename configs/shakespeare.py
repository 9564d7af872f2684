"""A small character-level GPT-2, from scratch, on Tiny Shakespeare or any text file."""

from ml_collections import ConfigDict

from scaled_training.experiments.config.fields import new_config
from scaled_training.experiments.tasks.language.fields import CHARACTER_FIELDS


def get_config() -> ConfigDict:
    return new_config(CHARACTER_FIELDS, learning_rate=2e-3, batch_size=16, log_every_steps=50)
