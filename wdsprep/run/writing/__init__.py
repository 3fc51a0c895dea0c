"""From finished batches to committed shards."""
