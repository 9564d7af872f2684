"""What user code leaves in a trace for `autoscale` to read."""
