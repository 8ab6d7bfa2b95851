"""What was asked: settings, and how they are read."""
