"""A restore reads a checkpoint into tensors, and proves them."""
