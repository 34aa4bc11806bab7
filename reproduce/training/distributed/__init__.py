"""Distributed training on Ray in deadline-bounded rounds (DiLoCo), and deterministic replay of its ledger."""
