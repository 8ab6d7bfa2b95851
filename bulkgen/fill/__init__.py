"""Writing answers back into the cells of the input."""
