"""Any Optax optimizer, computing in float32 and storing its moments in low precision."""

from .moments import register_moments
from .transform import DynamicRescaleState, dynamic_rescale
from .updates import apply_updates

__all__ = ["DynamicRescaleState", "apply_updates", "dynamic_rescale", "register_moments"]
