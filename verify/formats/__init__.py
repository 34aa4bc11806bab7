"""Parsers for model files and JSON. They treat input as untrusted, and read through a byte source."""
