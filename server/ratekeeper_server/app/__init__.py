"""Starts the service: its sockets and workers, and the parts inside each."""
