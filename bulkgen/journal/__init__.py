"""The checkpoint: facts in SQLite. Its queries select facts, and decide nothing."""
