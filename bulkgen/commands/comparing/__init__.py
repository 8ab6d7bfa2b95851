"""The page that `compare` writes, and its scoring against known answers."""
