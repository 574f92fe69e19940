"""Breaks things under load, and checks every verdict. docs/chaos.md has the method."""
