"""The first pass of a remix: which samples stay, in which order, and on which side."""
