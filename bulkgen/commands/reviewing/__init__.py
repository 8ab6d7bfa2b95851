"""Brings the job's validators to an editor's texts, for the review page and for `apply`."""
