"""Coverage-guided fuzzing of the parsers, and of the comparisons and reports that use their output."""
