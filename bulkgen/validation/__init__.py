"""Tests an answer against the job's schema and check."""
