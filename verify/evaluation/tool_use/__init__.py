"""Tool-use evaluation: generate the transcripts of each arm (treated, control, reference) and grade them."""
