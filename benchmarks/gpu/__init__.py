"""What `make gpu` runs: the checks and timings that need a real GPU."""
