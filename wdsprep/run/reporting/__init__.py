"""What the user sees of a run: warnings, progress and the summary."""
