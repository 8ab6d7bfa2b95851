"""The command line. Each command parses its flags, calls one method of `Job`, and prints the result."""
