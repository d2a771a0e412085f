"""Each library whose internals DeltaDeck relies on has its code here."""
