"""An editor's round: the sheet that she is given, and what her marks on it mean."""
