"""What a run would do: scan the input, decide each row, guard and estimate."""
