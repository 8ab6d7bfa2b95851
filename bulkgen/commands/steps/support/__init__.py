"""What the commands for a job with steps are built from, starting with the sessions that open it."""
