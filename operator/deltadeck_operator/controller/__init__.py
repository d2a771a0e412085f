"""Plans each pass over a resource, and talks to the cluster and the sidecars."""
