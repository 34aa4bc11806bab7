"""Audit rules for a Kvist manifest."""
