"""Post-training for well-formed turns and tool calls (the envelope phase of Kvist)."""
