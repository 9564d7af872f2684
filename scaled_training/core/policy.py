"""`Policy`: the format of each kind of tensor."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

import jax

from .formats import BFLOAT16, E4M3, E5M2, FLOAT16, FLOAT32, INT8, Format
from .hardware import chip_named, chip_of
from .paths import Path, check_patterns, matches

_FORMAT_FIELDS = ("activations", "operands", "gradient_operands", "params", "first_moment", "second_moment")
_OPTIONAL_FIELDS = ("weight_operands", "frozen", "hadamard_size", "stochastic_gradients", "tuned_for")
_INT8_BLOCKS = Format("int8", 32)


@dataclasses.dataclass(frozen=True, repr=False)
class Policy:
    """The formats to train in. Each is a `Format`, or a dtype for a per-tensor one. The defaults are `fp16`.

        st.Policy.of("fp8").override({"head": "fp16", "LayerNorm_*": "fp32"})

    Attributes:
      activations: values between operations, and results.
      operands: what matmuls and convolutions multiply. Blocks run along the contraction. In 8 bits without blocks, each
        row of an activation has its own scale.
      gradient_operands: the same, for an operand that is a gradient.
      params: the stored parameters.
      first_moment: optimizer state that averages gradients.
      second_moment: optimizer state that averages their squares.
      overrides: `(pattern, policy)` pairs for layers or parameters; the last one that matches wins.
      weight_operands: if not None, the format of an operand that is a parameter.
      frozen: parameters that aren't trained. None is `params`, but beside operands of 8 bits or fewer it is E4M3, or
        beside int8 ones, int8 in blocks of 32.
      hadamard_size: if not 0, terms are mixed in groups of this many before quantizing, to spread outliers: in the
        forward matmul for int8 operands, and in the weight's gradient for operands in blocks.
      stochastic_gradients: whether gradient operands in blocks round stochastically. In int8 they always do.
      tuned_for: set by `Policy.auto` to a family of chips. A matmul that 8 bits would not speed up there is bfloat16.
    """

    activations: Format = FLOAT16
    operands: Format = FLOAT16
    gradient_operands: Format = FLOAT16
    params: Format = FLOAT16
    first_moment: Format = FLOAT16
    second_moment: Format = FLOAT16
    overrides: tuple[tuple[str, Policy], ...] = ()
    weight_operands: Format | None = None
    frozen: Format = None  # type: ignore[assignment]
    hadamard_size: int = 0
    stochastic_gradients: bool = False
    tuned_for: str | None = None
    # `dataclasses.replace` passes this on, so a `frozen` that nobody chose follows the new formats.
    _derived_frozen: dataclasses.InitVar[Format | None] = None

    def __post_init__(self, _derived_frozen: Format | None) -> None:
        for field in _FORMAT_FIELDS:
            object.__setattr__(self, field, Format.of(getattr(self, field)))
        if self.frozen is None or self.frozen is _derived_frozen:
            self._derive_frozen()
        object.__setattr__(self, "frozen", Format.of(self.frozen))
        if self.weight_operands is not None:
            object.__setattr__(self, "weight_operands", Format.of(self.weight_operands))
        if self.activations.bits < 16 or self.activations.block_size:
            raise ValueError(
                f"Activations can't be {self.activations}: use float16, bfloat16 or float32 with one scale per tensor. "
                "8-bit and block formats are for operands, parameters and moments."
            )
        for field in {*_FORMAT_FIELDS, "weight_operands", "frozen"} - {"second_moment"}:
            if getattr(self, field) is not None and not getattr(self, field).signed:
                raise ValueError(f"{field} can't be {getattr(self, field)!r}, which has no negative values.")
        for field in ("params", "first_moment", "second_moment", "frozen"):
            getattr(self, field).check_storable()
        if self.operands == INT8:  # to nearest, the small entries beside a large one would vanish from every row
            object.__setattr__(self, "stochastic_gradients", True)
        self._check_operands()
        object.__setattr__(self, "overrides", _checked_overrides(self.overrides))

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self.__post_init__(state.get("_derived_frozen"))  # a pickle of format 1 has no `frozen`

    def _derive_frozen(self) -> None:
        eight_bits = _INT8_BLOCKS if self.operands == INT8 else E4M3
        derived = copy.copy(eight_bits if self.operands.bits <= 8 else self.params)  # known by its identity
        object.__setattr__(self, "frozen", derived)
        object.__setattr__(self, "_derived_frozen", derived)

    def _check_operands(self) -> None:
        first = self.operands
        for other in (first, self.gradient_operands, self.weight_operands or first):
            are_alike = first.block[-1:] == other.block[-1:] and first.scale == other.scale
            are_alike &= INT8 not in (first, other)
            if first != other and not (max(first.bits, other.bits) <= 8 and are_alike):
                raise ValueError(
                    f"A matmul can't multiply {first} by {other}. Give operands, gradient_operands and weight_operands "
                    "the same format, or floats of at most 8 bits with the same block size and kind of scale."
                )
            if other.block and (other.bits > 8 or not other.grid.is_float or other.block[-1] < 2):
                raise ValueError(
                    f"Operands can't be {other}: their blocks need an 8-bit type or e2m1, and at least 2 entries."
                )
        size = self.hadamard_size
        if not isinstance(size, int) or size < 0 or size & (size - 1):
            raise ValueError(f"hadamard_size must be a power of two, or 0 for no transform; got {size!r}.")
        if size and not (first.block or first == INT8):
            raise ValueError(f"hadamard_size needs operands in blocks, or in int8, not {first}.")
        if self.stochastic_gradients and not first.is_rounded_by_product:
            raise ValueError(f"stochastic_gradients needs operands in blocks, or in int8, not {first}.")

    @classmethod
    def of(cls, policy: PolicyLike) -> Policy:
        """Takes a `Policy`, a preset's name, or `"auto"`."""
        if isinstance(policy, Policy):
            return policy
        if isinstance(policy, str) and policy == "auto":
            return cls.auto()
        if not isinstance(policy, str) or policy not in _PRESETS:
            raise ValueError(f"Unknown policy {policy!r}. Use one of {', '.join(_PRESETS)}, auto, or an st.Policy.")
        return _PRESETS[policy]

    @classmethod
    def auto(cls, device_kind: str | None = None) -> Policy:
        """The fastest policy for a kind of device. Its state is stored as `fp8`'s is, on every chip.

        Matmuls are FP8 or INT8, whichever the chip is faster in. They are bfloat16 if it is faster in neither, if it
        is unknown, if a layer's weight is too small to repay quantizing, or if the chip has no 8-bit kernel for it.

        Args:
          device_kind: such as `"NVIDIA H100 80GB HBM3"` or `"TPU v6 lite"`. By default, that of `jax.devices()[0]`.
        """
        if not isinstance(device_kind, str | None):
            raise TypeError(f"Policy.auto takes a name, such as a device's `device_kind`, but got {device_kind!r}.")
        chip = chip_of(jax.devices()[0]) if device_kind is None else chip_named(device_kind)
        values, gradients = map(Format, chip.fastest) if chip.fastest else (BFLOAT16, BFLOAT16)
        return dataclasses.replace(
            _PRESETS["int8"] if values == INT8 else _FP8,
            activations=_FP8.activations if chip.fastest else BFLOAT16,
            operands=values,
            gradient_operands=gradients,
            frozen=E4M3,
            tuned_for=chip.name,
        )

    @staticmethod
    def presets() -> tuple[str, ...]:
        """The names of the presets. `"auto"` is not one: it depends on the chip."""
        return tuple(_PRESETS)

    @property
    def name(self) -> str:
        """`"auto"`, or the preset with these formats, whatever the overrides. Otherwise `"custom"`."""
        formats = dataclasses.replace(self, overrides=())
        if self.tuned_for is not None and formats == Policy.auto(self.tuned_for):
            return "auto"
        return next((name for name, preset in _PRESETS.items() if preset == formats), "custom")

    def override(self, overrides: Mapping[str, PolicyLike]) -> Policy:
        """A copy in which layers and parameters that match a pattern follow another policy.

        A pattern is a run of path parts, each a glob: `head`, `block_*/mlp`, `Dense_1/kernel`.
        """
        return dataclasses.replace(self, overrides=self.overrides + _checked_overrides(overrides))

    def at(self, *paths: Path) -> Policy:
        """The policy for something that goes by these paths."""
        for pattern, policy in reversed(self.overrides):
            if any(matches(pattern, path) for path in paths):
                return policy
        return self

    def check_overrides(self, paths: Collection[Path], kind: str) -> None:
        """Raises if an override matches none of the paths."""
        check_patterns(dict(self.overrides), paths, "policy override", kind)

    def __repr__(self) -> str:
        if self.name == "custom":
            usual = Policy(*(getattr(self, field) for field in _FORMAT_FIELDS))
            fields = [
                *_FORMAT_FIELDS,
                *(name for name in _OPTIONAL_FIELDS if getattr(self, name) != getattr(usual, name)),
            ]
            base = f"Policy({', '.join(f'{field}={getattr(self, field)!r}' for field in fields)})"
        elif self.name == "auto":
            base = f"Policy.auto({self.tuned_for!r})"
        else:
            base = f"Policy.of({self.name!r})"
        overrides = {pattern: p if p.name in ("auto", "custom") else p.name for pattern, p in self.overrides}
        return f"{base}.override({overrides!r})" if self.overrides else base


PolicyLike: TypeAlias = Policy | str


def _checked_overrides(overrides: Any) -> tuple[tuple[str, Policy], ...]:
    pairs = overrides.items() if isinstance(overrides, Mapping) else overrides
    checked = tuple((pattern, Policy.of(policy)) for pattern, policy in pairs)
    for pattern, policy in checked:
        if not isinstance(pattern, str) or not pattern.strip("/"):
            raise ValueError(f"An override's pattern must be a path such as 'block_*/mlp'; got {pattern!r}.")
        if policy.overrides:
            raise ValueError(f"The override {pattern!r} has overrides of its own. List them all on the outer policy.")
    return checked


def _uniform(format: Format) -> Policy:
    return Policy(format, format, format, format, format, format)


_MX = Format("e4m3", 32)
# Squares span twice the exponents that gradients do, so the second moment takes E5M2's range.
_FP8 = Policy(operands=E4M3, gradient_operands=E5M2, first_moment=_MX, second_moment=Format("e5m2", 32))
_COMPACT = dataclasses.replace(_FP8, first_moment=Format("e2m1", 32), second_moment=Format("log4", 32))


def _in_blocks(operands: Format, **recipe: Any) -> Policy:
    return dataclasses.replace(_FP8, operands=operands, gradient_operands=operands, **recipe)


_FP4_RECIPE = {"hadamard_size": 16, "stochastic_gradients": True}
_PRESETS = {
    "fp32": _uniform(FLOAT32),
    "bf16": _uniform(BFLOAT16),
    "fp16": _uniform(FLOAT16),
    "fp8": _FP8,
    "mxfp8": _in_blocks(_MX),
    "fp8_compact": _COMPACT,
    "fp8_minimal": dataclasses.replace(_COMPACT, params=_INT8_BLOCKS),
    "fp8_blockwise": _in_blocks(Format("e4m3", 128), weight_operands=Format("e4m3", (128, 128))),
    "mxfp4": _in_blocks(Format("e2m1", 32), **_FP4_RECIPE),
    "nvfp4": _in_blocks(
        Format("e2m1", 16, scale="e4m3"), weight_operands=Format("e2m1", (16, 16), scale="e4m3"), **_FP4_RECIPE
    ),
    "int8": dataclasses.replace(_FP8, operands=INT8, gradient_operands=INT8, hadamard_size=32),
}
DEFAULT_POLICY = _PRESETS["fp16"]
