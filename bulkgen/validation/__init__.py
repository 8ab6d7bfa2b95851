"""Validates answers against a job's schema, Pydantic model and Python check."""
