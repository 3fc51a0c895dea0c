"""Folders and zips: trees of loose images, with captions and labels in the files around them."""
