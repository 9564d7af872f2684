"""Compiles each contender's step for an H100, on any machine. Memory is XLA's own figure; time is modelled."""
