"""GGUF conversion, tensor reordering and in-place patching."""
