"""Which samples are kept: filters, and the join against a table."""
