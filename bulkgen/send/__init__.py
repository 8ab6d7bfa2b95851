"""Sends requests within rate limits and budgets, and handles the replies."""
