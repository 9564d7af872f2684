"""A run from start to end, sweeps of runs, and the use of a finished one."""
