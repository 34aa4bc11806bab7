"""Byte sources: local files, and Hub files read by range requests. Checks use only the interfaces in `base`."""
