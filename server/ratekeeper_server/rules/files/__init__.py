"""Reads rule files, and checks what they say."""
