"""Configs: defining their fields, and loading, overriding and recording them."""
