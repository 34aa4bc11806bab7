"""Check codes, by area. Their values are stable: `--json` and the Python API expose them."""
