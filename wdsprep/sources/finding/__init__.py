"""From what the user names to files, and from files to their kinds."""
