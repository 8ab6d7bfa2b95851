"""What several commands share, starting with the session that locks and opens a job."""
