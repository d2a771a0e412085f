"""What steps into Lightning's internals. The callback itself is `deltadeck.lightning`."""
