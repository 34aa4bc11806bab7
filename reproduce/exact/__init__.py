"""Arithmetic that is bit-identical on every processor, BLAS library and thread count."""
