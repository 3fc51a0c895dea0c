"""A pass: units that ranks claim, work on and commit."""
