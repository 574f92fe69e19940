"""How much callers asked of a limit at their busiest, and so which rate would have spared them."""

import struct
from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Callable, Iterable
from math import ceil
from typing import Final

from ratekeeper_server.model import UNITS_US, Algorithm, Limit
from ratekeeper_server.store.calendar import boundaries

# sliding_window.lua has this many parts, and may keep a count for one part longer.
_WINDOW_PARTS: Final = 32


def peak_finder(limit: Limit) -> Callable[[Iterable[int]], int]:
    """Makes a function from one caller's times, in order, to its most requests in one period."""
    period_us, calendar = limit.period_us, limit.calendar
    span_us = period_us
    if limit.algorithm is Algorithm.sliding_window:
        span_us += ceil(period_us / _WINDOW_PARTS)

    def in_any_span(times_us: Iterable[int], span_us: int = span_us) -> int:
        # It never shrinks, so its length is the peak so far.
        recent: deque[int] = deque()
        for time_us in times_us:
            if recent and recent[0] <= time_us - span_us:
                recent.popleft()
            recent.append(time_us)
        return len(recent)

    def window_start(time_us: int) -> int:
        if not calendar:
            return time_us - time_us % period_us
        packed = boundaries(calendar, time_us // UNITS_US["hour"])
        starts = struct.unpack(f"<{len(packed) // 8}d", packed)
        return int(starts[bisect_right(starts, time_us) - 1])

    if limit.algorithm is Algorithm.fixed_window:
        return lambda times_us: in_any_span(map(window_start, times_us), 1)
    return in_any_span


def sparing_peak(callers_by_peak: Counter[int]) -> int:
    """Return the least peak that at least 99.9% of callers stayed within."""
    may_exceed = callers_by_peak.total() // 1000
    for peak in sorted(callers_by_peak, reverse=True):
        may_exceed -= callers_by_peak[peak]
        if may_exceed < 0:
            return peak
    return 0
