"""Managing a run from outside its trainer: listing, labelling and following it. No torch."""
