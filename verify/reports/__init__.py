"""Renders reports. Every string that comes from a file is escaped."""
