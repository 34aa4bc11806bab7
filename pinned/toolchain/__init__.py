"""The pinned llama.cpp builds, Python environments and GPU drivers."""
