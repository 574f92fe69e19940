"""Runs access logs through rules, at the logs' own times, on a throwaway Redis."""


class ReplayError(Exception):
    """The replay cannot give a true answer. The message says what to change."""
