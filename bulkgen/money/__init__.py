"""Prices, books and budgets."""
