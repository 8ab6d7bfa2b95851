"""Rules and values. Nothing here does I/O or reads a clock."""
