"""A dataset on a server, behind a cache on the local disk."""
