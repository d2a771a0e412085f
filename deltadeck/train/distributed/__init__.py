"""Ranks find each other and agree here."""
