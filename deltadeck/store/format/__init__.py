"""The stored format: names, records, and the layout of rows."""
