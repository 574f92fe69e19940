"""Bounds that the service sets on a call, and that the client keeps within."""

from typing import Final

MAX_TOGETHER: Final = 31  # A check may bring this many inline limits beside its own or the rules.
MAX_EARLIER: Final = 8  # It may name this many earlier checks of the same web request.
MAX_PAUSE_DAYS: Final = 30
