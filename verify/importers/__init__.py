"""Readers for manifests and for other tools' records: Kvist manifests and cluster logs."""
