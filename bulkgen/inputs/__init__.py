"""Input formats, each read as a stream of row batches."""
