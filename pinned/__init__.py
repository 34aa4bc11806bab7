"""Pinned inputs and tools: locks, downloads by digest, the llama.cpp build and the sandbox."""

__version__ = "0.5.0"
