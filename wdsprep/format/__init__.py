"""What wdsprep stores, byte for byte. docs/format.md describes it."""
