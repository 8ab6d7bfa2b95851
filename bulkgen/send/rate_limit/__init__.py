"""Rate limiters. They are given the time, so they also run in a simulation."""
