"""The tiers in host memory and in Valkey, from which lookups are answered."""
