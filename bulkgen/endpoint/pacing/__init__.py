"""Finds how fast a provider lets us go. It is handed the time, and so runs as well in a simulation."""
