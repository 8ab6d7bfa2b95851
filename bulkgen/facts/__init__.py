"""What is known of rows, requests and attempts, as plain values."""
