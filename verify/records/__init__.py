"""Stored schemas: the manifest, ledgers, checksum lists and evidence."""
