"""One function for each command, and the session that locks and opens a job for them."""
