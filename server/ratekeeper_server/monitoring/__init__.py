"""Turns the engine's tally into metrics, log lines and reports."""
