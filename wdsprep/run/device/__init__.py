"""The models on one device: choosing their form and precision, and running batches through them."""
