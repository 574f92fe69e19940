"""Puts limits, callers and matches into words for people."""
