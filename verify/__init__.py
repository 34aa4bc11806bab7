"""Verification of releases: file formats, records, checks, gates and reports. Never imports torch."""
