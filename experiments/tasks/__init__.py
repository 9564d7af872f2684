"""The problems that the driver trains on, and what it needs to know about one."""
