def stock(sku: str, town: str = "Leeds") -> int:
    """Count the units in a shop."""
    return 3
