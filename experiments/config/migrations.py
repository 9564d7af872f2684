"""Brings a config.json that an earlier release wrote up to date. No other code knows what such a file may lack."""

from collections.abc import Mapping
from typing import Any

# For each family of configs: the fields that it always had, by which it is known, and those that it gained later.
# A gained field's value here is the one that does what a run without it did. That need not be today's default.
_GAINED_FIELDS: dict[tuple[str, ...], dict[str, Any]] = {
    ("model_args", "momentum"): {"image_size": 0, "validation_fraction": 0.1, "label_column": ""},
    ("text_encoding",): {"text_field": ""},
    ("text_encoding", "pretrained"): {"lora_rank": 0, "lora_alpha": 32.0, "export": "float32"},
}


def migrated(saved: Mapping[str, Any]) -> dict[str, Any]:
    """`saved` as this release would have recorded the same run."""
    config = dict(saved)
    for family, gained in _GAINED_FIELDS.items():
        if all(field in saved for field in family):
            for field, value in gained.items():
                config.setdefault(field, value)
    return config
