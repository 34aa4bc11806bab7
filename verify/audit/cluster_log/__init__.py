"""Audit rules, notes and charts for a cluster training log."""
