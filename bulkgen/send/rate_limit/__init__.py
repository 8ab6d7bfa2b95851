"""Rate limiters: an adaptive one that finds a provider's limits, and a fixed one for the user's `rpm` and `tpm`.

The adaptive limiter takes the current time as an argument and reads no clock, so it also runs in a simulation.
"""
