"""Stores parameters in a policy's formats."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from ..core import storage
from ..core.formats import E4M3, E5M2
from ..core.layout import Layout
from ..core.numerics.unit_scale import has_unit_scale
from ..core.paths import Path, check_patterns, matches, path_of
from ..core.policy import Policy
from ..core.scaled_array import ScaledArray, is_scaled
from ..core.sharding import replicated_like
from ..core.storage import has_16_bits
from ..core.tracing import markers, narrowing
from .formats import parameter_format


def frozen_paths(params: Any, patterns: str | Iterable[Any]) -> frozenset[Path]:
    """The paths of the parameters that match a pattern. A path stands for itself."""
    given = [patterns] if isinstance(patterns, str) or not isinstance(patterns, Iterable) else list(patterns)
    if isinstance(patterns, Mapping) or not all(isinstance(each, str | tuple) for each in given):
        raise TypeError(
            f"`frozen` takes patterns of parameters' paths, such as ['encoder', '*/bias']; got {patterns!r}."
        )
    paths, texts = _paths(params), [each for each in given if isinstance(each, str)]
    exact = {tuple(map(str, each)) for each in given if isinstance(each, tuple)}
    texts += ["/".join(path) for path in exact.difference(paths)]
    check_patterns(texts, paths, "frozen pattern", "parameter")
    return frozenset(path for path in paths if path in exact or any(matches(text, path) for text in texts))


def _paths(params: Any) -> list[Path]:
    return [path_of(keys) for keys, _ in jax.tree.leaves_with_path(params, is_leaf=is_scaled)]


def store_params(
    params: Any, policy: Policy, frozen: Iterable[Any] = (), load: Callable[[Path, Any], Any] | None = None
) -> Any:
    """Float parameters in the policy's formats, one leaf at a time. `load(path, leaf)` gives each one's values."""
    policy.check_overrides(_paths(params), "parameter (for a layer without parameters, use st.policy_scope)")
    paths = frozen_paths(params, frozen)

    def convert(keys: Any, given: Any) -> Any:
        path = path_of(keys)
        store = functools.partial(_store_param, path=path, policy=policy, frozen=path in paths, origin=_origin(given))
        stored = store(given if load is None else load(path, given))
        # Inside `autoscale` that has only quantized its values. It becomes a parameter as it leaves.
        return narrowing.request(stored, store) if markers.inside_autoscale() else stored

    return jax.tree.map_with_path(convert, params, is_leaf=is_scaled)


def _store_param(leaf: Any, path: Path, policy: Policy, frozen: bool, origin: str | None = None) -> Any:
    if not storage.is_float(leaf) and not isinstance(leaf, float):
        return leaf
    format = parameter_format(policy, path, getattr(leaf, "shape", ()), frozen)
    if frozen and getattr(leaf, "dtype", None) in (E4M3.dtype, E5M2.dtype) and not markers.inside_autoscale():
        leaf = ScaledArray(jnp.asarray(leaf), replicated_like(leaf, jnp.ones((), jnp.float32)))
    layout = Layout(frozen=frozen, origin=origin, policy=policy)
    if frozen and is_scaled(leaf) and leaf.format.bits <= format.bits < 32:  # It was quantized before, and stays so.
        format = leaf.format
        if not has_unit_scale(format, layout):
            return storage.held_like(leaf, layout)
    return storage.convert(leaf, format, like=layout)


def requantized(params: Any, policy: Policy, frozen: Collection[Path]) -> Any:
    """The parameters, with any stored again that a user has replaced by a plain array, or given float32 data."""

    def convert(keys: Any, leaf: Any) -> Any:
        path = path_of(keys)

        def store(x: Any) -> Any:
            return _store_param(x, path, policy, path in frozen, _origin(x)) if is_edited(x) else x

        def is_edited(x: Any) -> bool:
            if not is_scaled(x):
                return storage.is_float(x)
            is_float32 = x.layout.policy == policy and x.data.dtype == jnp.float32
            return is_float32 and parameter_format(policy, path, x.shape, x.frozen).bits < 32

        return narrowing.request(leaf, store) if markers.inside_autoscale() else store(leaf)

    return jax.tree.map_with_path(convert, params, is_leaf=is_scaled)


def _origin(leaf: Any) -> str | None:
    if is_scaled(leaf):
        return leaf.layout.origin
    return leaf.dtype.name if has_16_bits(leaf) else None
