"""Configs: loading, overriding, checking and recording them."""
