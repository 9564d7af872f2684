"""Moves an optimizer's state between float32, which it computes in, and the form that it is stored in."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..core import storage
from ..core.formats import Format
from ..core.moment import Moment, is_moment
from ..core.numerics import noise
from ..core.paths import Path
from ..core.policy import Policy
from ..core.scaled_array import dequantized_cheaply, is_quantized, is_scaled
from ..core.tracing import markers, narrowing
from ..core.xla import scheduling
from .formats import Form, moment_format
from .moments import Slot, map_state


@dataclasses.dataclass(frozen=True)
class MomentStorage:
    """How one optimizer's moments are stored. `least_bits` is what `inspection.least_bits` found."""

    policy: Policy
    form: Form
    least_bits: Mapping[Path, int | None]

    def is_ours(self, slot: Slot, leaf: Any) -> bool:
        """Whether the leaf is a moment whose type the optimizer has left open."""
        is_registered = slot.order is not None and (is_quantized(leaf) or storage.is_float(leaf))
        return is_registered and self.least_bits.get(slot.path, 0) is not None

    def create(self, slot: Slot, x: jax.Array, is_zero: bool = False) -> Any:
        """x as the moment in this slot, rounded to nearest."""
        format = self._format(slot, x)
        if self.form is Form.PLAIN:
            return x.astype(format.dtype)
        if self.form is Form.SCALED and markers.inside_autoscale():
            return storage.convert(x, format)
        # XLA would measure a tensor of zeros at compile time, at seconds per million entries.
        stored = storage.zeros_like(x, format) if is_zero else storage.in_format(x, format)
        return Moment.folding(stored, x) if self.form is Form.PACKED else stored

    def dequantize(self, state: Any) -> Any:
        """The state as the optimizer itself would have it."""

        def read(slot: Slot, leaf: Any) -> Any:
            if slot.path[:-1] in self.least_bits:
                raise ValueError(
                    f"The moment {'/'.join(slot.path[:-1])} is a tree of codes and scales, as a packed one is saved. "
                    "Restore it into the state of dynamic_rescale(..., packed=True), or with st.restore."
                )
            if is_moment(leaf):
                return leaf.like_parameter(dequantized_cheaply(leaf.unfolded()))
            return storage.as_float32(leaf) if self.is_ours(slot, leaf) else dequantized_cheaply(leaf)

        return map_state(read, state)

    def quantize(self, old_state: Any, new_state: Any, step: jax.Array, skip: jax.Array) -> Any:
        """The new state with its moments rounded stochastically, or if `skip`, the old one bit for bit."""
        # Two wrapped optimizers in one `partition` have the same count, but not the same leaves.
        paths = [jax.tree_util.keystr(keys) for keys, _ in jax.tree.leaves_with_path(new_state)]
        seeds = noise.seeds(step, "".join(paths))

        def keep_or_replace(old: Any, new: Any) -> Any:
            if not storage.is_float(old):
                return jnp.where(skip, old, new)
            # A scaled leaf here belongs to a nested `dynamic_rescale`, which has rounded it already.
            return storage.store(dequantized_cheaply(new), old, np.uint32(0), skip)

        def store(slot: Slot, old: Any, new: Any) -> Any:
            if not self.is_ours(slot, old):
                return jax.tree.map(keep_or_replace, old, new, is_leaf=is_scaled)
            (new,) = jax.tree.leaves(new)  # out of any NNX variable
            new = scheduling.recomputed(new) if self._format(slot, new).bits < 32 else new
            old = self._reformatted(slot, old)
            held = old.unfolded() if is_moment(old) else old
            stored = storage.store(new, held, next(seeds), skip, stay_positive=slot.order == 2)
            if self.form is Form.SCALED and markers.inside_autoscale():
                return narrowing.request(stored, lambda x: x if is_scaled(x) else self.create(slot, x))
            return old.holding(stored) if is_moment(old) else stored

        return map_state(store, old_state, new_state)

    def _reformatted(self, slot: Slot, old: Any) -> Any:
        """A moment that a user has replaced by a plain array goes back into its form.

        Inside `autoscale` a `ScaledArray` looks plain too, so there that waits until the moment leaves the transform.
        """
        may_be_scaled = self.form is Form.SCALED and markers.inside_autoscale()
        is_in_form = is_quantized(old) or (self.form is Form.PLAIN and old.dtype == jnp.bfloat16)
        if is_in_form or may_be_scaled or slot.path not in self.least_bits:
            return old
        return self.create(slot, jnp.asarray(old))

    def _format(self, slot: Slot, x: jax.Array) -> Format:
        return moment_format(self.policy, self.form, slot, x.shape, self.least_bits.get(slot.path) or 0)
