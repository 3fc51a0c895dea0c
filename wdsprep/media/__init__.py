"""Decoding and cutting what a sample shows."""
