"""Works out what a run will do with each row, and what it will cost."""
