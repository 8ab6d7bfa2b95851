"""Sending by way of a provider's batches. `facts/batch.py` has their stages, and what a kill leaves at each."""
