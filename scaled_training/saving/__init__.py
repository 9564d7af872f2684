"""Reads states back, whichever release saved them."""

from . import state_dicts  # noqa: F401  It tells `flax.serialization` about `ScaledArray`s.
from .restoring import restore

__all__ = ["restore"]
