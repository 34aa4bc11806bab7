"""Inspects this machine: the `doctor` and `cache` commands."""
