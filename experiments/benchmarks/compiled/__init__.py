"""Compiles each contender's step for a GPU, on any machine. Memory is XLA's own figure; time is modelled."""
