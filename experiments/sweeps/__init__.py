"""Sweeps: many runs of one config, each in its own folder, and a comparison of them."""

from .planning import plan_sweep
from .running import run_sweep

__all__ = ["plan_sweep", "run_sweep"]
