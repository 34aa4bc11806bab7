"""Seeded tool-use tasks with verifiable answers."""
