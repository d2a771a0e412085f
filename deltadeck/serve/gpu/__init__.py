"""The tier in a GPU's memory."""
