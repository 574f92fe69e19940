"""Finds the limits that a request meets, and what it is charged."""
