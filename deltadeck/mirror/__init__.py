"""A mirror is a proved local copy of a run's tables, which follows the run by its deltas."""
