"""Writes a finished build as a release directory and a manifest, and compares rebuilds with published
releases.
"""
