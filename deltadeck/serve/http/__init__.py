"""The HTTP server behind `deltadeck serve`."""
