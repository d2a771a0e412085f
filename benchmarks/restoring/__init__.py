"""Times the ways of reading a checkpoint back, from the page cache."""
