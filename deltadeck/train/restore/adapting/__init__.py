"""Reads a checkpoint into a model that differs from it: by a warm start, or by a new plan."""
