"""Ratekeeper's protocol messages."""
