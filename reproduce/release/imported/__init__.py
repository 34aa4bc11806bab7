"""Rebuilds releases that were made without samebits, and whose records are incomplete."""
