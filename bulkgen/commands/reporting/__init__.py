"""The sections and rows that `report` gathers for its page."""
