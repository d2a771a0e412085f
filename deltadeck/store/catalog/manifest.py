"""A manifest says what one checkpoint consists of."""

from deltadeck.store.format.records import Manifest

__all__ = ["Manifest"]
