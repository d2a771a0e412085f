"""Rows are read from data objects, and packed into them, here."""
