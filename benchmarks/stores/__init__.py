"""What it costs to move bytes to and from a store, and how many requests a run makes."""
