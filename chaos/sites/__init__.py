"""Sends visitors through a real gateway or a client, and checks what reaches the application."""
