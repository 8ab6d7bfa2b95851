"""What a job brings to shape its answers: tools, a schema and a check."""
