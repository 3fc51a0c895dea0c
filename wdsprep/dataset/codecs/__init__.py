"""A column's values as members' bytes, and back."""
