"""Scans one file, and compares it with its record."""
