"""Keeps a test within one fixed window of the real clock."""

import time

HOUR, DAY = 3600, 86_400
_LONGEST_TEST = 45


def wait_out_the_end_of(period):
    """Sleep into the next window if this one could end, and reset its counts, during a test."""
    if (left := -time.time() % period) < _LONGEST_TEST:
        time.sleep(left + 0.1)
