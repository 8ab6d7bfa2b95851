"""Readers for each input format, and local and S3 storage with their locks."""
