"""A fault-injection drill: a small cluster on one machine."""
