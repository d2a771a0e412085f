"""The places that hold a store's bytes, behind one small interface."""
