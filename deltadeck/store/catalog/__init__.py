"""The catalog says which checkpoints a store lists, and who may write the next."""
