"""What bulkgen keeps: the journal, the output, exports and the lock."""
