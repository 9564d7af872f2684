"""Reads a model's config.json. An option that changes the arithmetic is either implemented or refused."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

from ....errors import UserError, suggest
from .. import rotary
from ..decoder import ACTIVATIONS
from ..llama import LlamaArchitecture
from ..model import Architecture


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a family's files name and store tensors."""

    prefix: str  # Names may have it or not.
    embedding: str
    constants: re.Pattern[str]  # Older files store these, which are not parameters.
    kernels_transposed: bool  # PyTorch's `Linear` is, and GPT-2's `Conv1D` isn't.


_GPT2 = Layout("transformer.", "wte.weight", re.compile(r"h\.\d+\.attn\.(masked_)?bias"), False)
_LLAMA = Layout("model.", "embed_tokens.weight", re.compile(r"(.*\.)?rotary_emb\.inv_freq"), True)
LAYOUTS = {"gpt2": _GPT2, "llama": _LLAMA, "qwen2": _LLAMA, "qwen3": _LLAMA}

# What transformers assumes for a missing field. The other sizes default alike in the three families.
_QWEN = {"vocab_size": 151936, "intermediate_size": 22016, "max_position_embeddings": 32768, "num_key_value_heads": 32}
_DEFAULTS = {"llama": {}, "qwen2": _QWEN, "qwen3": _QWEN | {"head_dim": 128}}
_SCALING_FIELDS = {
    "default": (),
    "dynamic": (),
    "linear": (),
    "llama3": ("low_freq_factor", "high_freq_factor"),
    "yarn": ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate", "finetuned"),
}
_ROTARY_FIELDS = ("rope_type", "type", "rope_theta", "factor", "partial_rotary_factor")
_ORIGINAL_LENGTH = "original_max_position_embeddings"


@dataclasses.dataclass(frozen=True)
class _Fields:
    values: Mapping[str, Any]
    source: str

    def positive(self, field: str, default: Any, kind: type | None = None) -> Any:
        """A missing or null field means the default. Without a default, name the `kind`."""
        kind = kind or type(default)
        value = default if self.values.get(field) is None else self.values[field]
        if type(value) not in (int, kind) or not 0 < value < math.inf:
            raise UserError(f"{field} in {self.source} is {value!r}. It must be a positive {kind.__name__}.")
        return kind(value)

    def flag(self, field: str, default: bool) -> bool:
        value = self.values.get(field, default)
        if value not in (True, False, None):
            raise UserError(f"{field} in {self.source} is {value!r}. It must be true or false.")
        return bool(value)

    def activation(self, field: str, default: str) -> str:
        name = str(self.values.get(field, default))
        if name not in ACTIVATIONS:
            raise UserError(f"{self.source} asks for the activation {name!r}. {suggest(name, ACTIVATIONS)}")
        return name

    def require(self, **supported: Any) -> None:
        for field, value in supported.items():
            if self.values.get(field) not in (None, value):
                raise UserError(
                    f"{self.source} sets {field} to {self.values[field]}. Only models with {value} can be loaded."
                )

    def require_multiple(self, field: str, value: int, of: str, divisor: int) -> None:
        if value % divisor:
            raise UserError(f"{field} in {self.source} is {value}. It must be a multiple of {of}, {divisor}.")


def read_architecture(config: Mapping[str, Any], source: object) -> Architecture | LlamaArchitecture:
    family = config.get("model_type")
    if not isinstance(family, str) or family not in LAYOUTS:
        raise UserError(
            f"{source} has model_type {family!r}, and only {', '.join(LAYOUTS)} can be loaded. "
            "Try HuggingFaceTB/SmolLM2-135M-Instruct or distilbert/distilgpt2."
        )
    if family == "gpt2":
        return _gpt2(_Fields(config, str(source)))
    return _llama(_Fields({**_DEFAULTS[family], **config}, str(source)), family)


def _gpt2(fields: _Fields) -> Architecture:
    fields.require(add_cross_attention=False, scale_attn_by_inverse_layer_idx=False, scale_attn_weights=True)
    features, num_heads = fields.positive("n_embd", 768), fields.positive("n_head", 12)
    fields.require_multiple("n_embd", features, "n_head", num_heads)
    return Architecture(
        vocab_size=fields.positive("vocab_size", 50257),
        max_length=fields.positive("n_positions", 1024),
        features=features,
        mlp_features=fields.positive("n_inner", 4 * features),
        num_heads=num_heads,
        num_layers=fields.positive("n_layer", 12),
        activation=fields.activation("activation_function", "gelu_new"),
        norm_epsilon=fields.positive("layer_norm_epsilon", 1e-5),
        tied_head=fields.flag("tie_word_embeddings", True),
    )


def _llama(fields: _Fields, family: str) -> LlamaArchitecture:
    features, num_layers = fields.positive("hidden_size", 4096), fields.positive("num_hidden_layers", 32)
    fields.require(use_sliding_window=False, rope_interleaved=False, is_causal=True, partial_rotary_factor=1)
    if other := [kind for kind in fields.values.get("layer_types") or () if kind != "full_attention"]:
        raise UserError(f"layer_types in {fields.source} has {other[0]}. Only full_attention can be loaded.")
    num_heads = fields.positive("num_attention_heads", 32)
    num_key_value_heads = fields.positive("num_key_value_heads", num_heads)
    fields.require_multiple("num_attention_heads", num_heads, "num_key_value_heads", num_key_value_heads)
    head_features = fields.positive("head_dim", features // num_heads)
    fields.require_multiple("head_dim", head_features, "a rotary pair's features", 2)
    max_length = fields.positive("max_position_embeddings", 2048)
    attention_bias = family != "qwen2" and fields.flag("attention_bias", False)
    return LlamaArchitecture(
        vocab_size=fields.positive("vocab_size", 32000),
        max_length=max_length,
        features=features,
        mlp_features=fields.positive("intermediate_size", 11008),
        num_heads=num_heads,
        num_key_value_heads=num_key_value_heads,
        head_features=head_features,
        num_layers=num_layers,
        rotary=_rotary(fields, head_features, max_length),
        activation=fields.activation("hidden_act", "silu"),
        norm_epsilon=fields.positive("rms_norm_eps", 1e-6),
        tied_head=fields.flag("tie_word_embeddings", False),
        query_key_value_bias=family == "qwen2" or attention_bias,
        output_bias=attention_bias,
        mlp_bias=family == "llama" and fields.flag("mlp_bias", False),
        query_key_norm=family == "qwen3",
    )


def _rotary(model: _Fields, features: int, max_length: int) -> rotary.Rotary:
    """transformers 4 writes `rope_theta` and `rope_scaling`. Version 5 puts both into `rope_parameters`."""
    name = "rope_scaling" if model.values.get("rope_scaling") else "rope_parameters"
    fields = _Fields(model.values.get(name) or {}, f"{name} in {model.source}")
    if not isinstance(fields.values, dict):
        raise UserError(f"{fields.source} is {fields.values!r}. It must be an object.")
    kind = str(fields.values.get("rope_type", fields.values.get("type", "default")))
    if kind not in _SCALING_FIELDS:
        raise UserError(f"{fields.source} asks for the scaling {kind!r}. {suggest(kind, _SCALING_FIELDS)}")
    if unknown := fields.values.keys() - {*_ROTARY_FIELDS, _ORIGINAL_LENGTH, *_SCALING_FIELDS[kind]}:
        raise UserError(f"{fields.source} sets {min(unknown)}. Only models without it can be loaded.")
    fields.require(partial_rotary_factor=1)
    theta = fields.positive("rope_theta", model.positive("rope_theta", 10000.0))
    if kind in ("default", "dynamic"):  # Dynamic scaling begins past `max_length`, which no sequence here exceeds.
        return rotary.plain(features, theta)
    length = model.positive(_ORIGINAL_LENGTH, fields.positive(_ORIGINAL_LENGTH, max_length))
    factor = fields.positive("factor", max_length / length if kind == "yarn" else None, float)
    if kind == "linear":
        return rotary.linear(features, theta, factor)
    if kind == "llama3":
        slow, fast = (fields.positive(field, None, float) for field in _SCALING_FIELDS[kind])
        if slow > fast:
            raise UserError(f"low_freq_factor in {fields.source} is {slow}. It can't exceed high_freq_factor, {fast}.")
        return rotary.llama3(features, theta, factor, length, slow, fast)
    slow, fast = fields.positive("beta_slow", 1.0), fields.positive("beta_fast", 32.0)
    stretched = rotary.yarn(features, theta, factor, length, slow, fast, fields.flag("truncate", True))
    return dataclasses.replace(stretched, gain=_yarn_gain(fields, factor))


def _yarn_gain(fields: _Fields, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    gain = 1 + growth
    if fields.values.get("mscale") and fields.values.get("mscale_all_dim"):
        gain = (1 + growth * fields.positive("mscale", 1.0)) / (1 + growth * fields.positive("mscale_all_dim", 1.0))
    return fields.positive("attention_factor", gain)
