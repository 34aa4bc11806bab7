"""Benchmarks each job against peer tools and its lower bound. Only ratios within one run are comparable."""
