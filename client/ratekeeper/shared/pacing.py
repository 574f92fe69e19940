"""What marks the leaky bucket that paces calls to a vendor."""

from typing import Final

QUEUE_LENGTH: Final = 1_000_000  # Each process takes one place, so the queue is never full.
