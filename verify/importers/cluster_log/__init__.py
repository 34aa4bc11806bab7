"""The text format of a cluster training log: its data model, parser and writer."""
