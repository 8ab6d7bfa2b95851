"""`[checks]`: reads the table, renders its templates, and applies the rules in `validation/rules` to an answer."""
