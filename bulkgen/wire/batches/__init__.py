"""Providers' batch endpoints. Each protocol is only the calls; what to do with them is decided in `send.batch`."""
