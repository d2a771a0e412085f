"""Decides what the webhooks do to a new pod or Job. Every function here is pure."""
