"""A job's settings, job files, and loading the user's Python code."""
