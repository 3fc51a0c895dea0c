"""Reads videos, and chooses their clips."""
