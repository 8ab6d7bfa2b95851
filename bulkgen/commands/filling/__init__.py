"""The import file that `fill` writes, for a single job or for one with steps."""
