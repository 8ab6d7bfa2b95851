"""Self-contained HTML pages, which share one layout, one style sheet and one row viewer."""
