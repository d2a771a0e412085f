"""A capture finds the changed rows, and hands them to the sidecar."""
