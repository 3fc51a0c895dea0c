"""Reads a finished dataset for training. Nothing here imports a model library."""
