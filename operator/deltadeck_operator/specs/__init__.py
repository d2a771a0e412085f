"""Builds the objects that the operator runs: containers, merge Jobs and servers."""
