"""Which samples make which batch, on which rank. Nothing here reads a shard."""
