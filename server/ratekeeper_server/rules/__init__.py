"""Loads and checks rule files, and turns requests into charges. No sockets, no Redis."""
