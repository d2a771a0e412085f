"""The node's copy of a trainer's shards, from which a restart reads instead of the store.

It holds data objects as the store does: each checkpoint's are added, and now and then folded.
"""
