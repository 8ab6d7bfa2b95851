"""The journal, a row's history, and the function that decides each row's status."""
