"""Readers for each input format, and local and S3 storage with their locks.

Start with `formats`, which chooses a reader for an input, and `storage`, which hides where a file is kept.
"""
