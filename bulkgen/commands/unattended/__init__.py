"""What `[publish]` and `[notify]` add around a run."""
