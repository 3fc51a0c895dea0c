"""Looking at a dataset: inspect, verify and preview."""
