"""The Parquet output, and the files that are made from it."""
