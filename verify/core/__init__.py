"""Checks, check codes, reports and limits, which every other subpackage uses."""
