"""The commands for a job with steps, which call the ordinary commands for each step."""
