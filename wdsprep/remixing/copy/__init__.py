"""The second pass of a remix: copies the samples that stay."""
