"""What each verb does, apart from how it is typed and printed."""
