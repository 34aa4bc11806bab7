"""Proves that a quantized GGUF derives from its source, by requantizing the source."""
