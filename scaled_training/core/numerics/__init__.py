"""Arithmetic on arrays: measuring, scaling, rounding and multiplying."""
