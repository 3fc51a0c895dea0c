"""What a dataset is to hold, and how far it has come."""
