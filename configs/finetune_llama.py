"""Fine-tunes a Llama, Qwen2 or Qwen3 in FP8, and writes it to WORKDIR/model. Needs the `language` extra."""

from ml_collections import ConfigDict

from scaled_training.configs._language import fine_tuning_config


def get_config() -> ConfigDict:
    config = fine_tuning_config("HuggingFaceTB/SmolLM2-135M-Instruct", learning_rate=1e-4)
    config.report = False  # It needs more memory than training does.
    return config.lock()
