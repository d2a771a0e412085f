"""The one check of rows against the digests that the trainer stored."""
