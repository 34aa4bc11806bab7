"""Signed in-toto statements with SLSA provenance."""
