"""Fidelity: the KL divergence and top-k agreement of a model with a reference, per token position."""
