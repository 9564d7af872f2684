"""A run from start to end, and the use of a finished one."""
