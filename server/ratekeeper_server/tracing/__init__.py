"""Turns a sample of checks into OpenTelemetry spans. Only `export.py` needs the extra `tracing`."""
