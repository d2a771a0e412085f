"""`track="lookups"`: hooks mark the rows that are looked up, and a checkpoint reads only those."""
