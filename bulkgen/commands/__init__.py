"""A module for each command, and `dispatch`, which chooses between these and their versions in `steps`.

The other packages here hold the commands' helpers.
"""
