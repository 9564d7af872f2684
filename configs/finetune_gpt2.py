"""Fine-tunes a pretrained GPT-2 in FP8, and writes it to WORKDIR/model. Needs the `language` extra."""

from ml_collections import ConfigDict

from scaled_training.configs._language import fine_tuning_config


def get_config() -> ConfigDict:
    return fine_tuning_config("distilbert/distilgpt2", learning_rate=5e-5).lock()
