"""The Python interface: `Job` and its short forms. The command line is built on it too."""
