"""HTTP, server-sent events and reply decoding."""
