"""Decides how a failed workload is healed. Every function here is pure."""
