"""Errors, digests, atomic writes, safe paths, validation and progress reporting."""
