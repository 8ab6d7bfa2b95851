"""Sends requests through a provider's batch API.

`BatchRunner` drives the other parts. `BatchBuilder` writes rows into files, `BatchSubmitter` creates a batch from each
file, `BatchTracker` polls the open batches, and `BatchCollector` passes their results to the reply handler.
"""
