"""A place to send to, with its health, its pace and the user's ceilings."""
