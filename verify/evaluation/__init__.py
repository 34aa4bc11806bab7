"""Evaluate models: fidelity to a reference, tool use, and the bakeoff."""
