"""Attributes and the conditions on them, spelt alike in rule files and in requests."""
