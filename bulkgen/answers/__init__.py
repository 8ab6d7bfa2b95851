"""What a job brings to shape its answers: tools, a schema, a check and images."""
