"""Runs a dependency graph of steps and caches their results. It depends on no particular step kind."""
