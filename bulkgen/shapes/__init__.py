"""The stages between reading and rendering: `group` makes one row of many, and `each` many of one."""
