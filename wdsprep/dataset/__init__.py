"""A stored dataset: what it holds, byte for byte, and how it is read. docs/format.md describes it."""
