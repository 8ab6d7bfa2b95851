"""Sends requests through a provider's batch API."""
