"""Bytes that are read in order: from a connection, a command or an archive."""
