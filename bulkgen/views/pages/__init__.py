"""HTML pages that need nothing else. They share one layout, one style and one row viewer."""
