"""A user's state is turned into trees of plain data and pieces of tensors here."""
