"""A job from start to end: ranks, devices, the writer, and what the user sees."""
