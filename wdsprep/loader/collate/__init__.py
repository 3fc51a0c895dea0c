"""From samples' members to a batch of tensors."""
