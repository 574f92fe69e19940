"""Signs of a wrong set-up that only traffic reveals. They go to the log and into reports.

Callers choose some of the words, so both the memory that notices take and the pace at which they
are logged have a bound.
"""

import logging
from dataclasses import dataclass
from heapq import nlargest
from math import inf
from time import monotonic
from typing import Final

from ratekeeper_server.text import printable

log = logging.getLogger(__name__)

MOST: Final = 64  # This many are remembered, and this many may be logged at once.
MOST_REPORTED: Final = 10
LONGEST: Final = 500
RECENT_SECONDS: Final = 60
LINE_SECONDS: Final = 60  # Once the first lines are spent, the log gets one in this time.


@dataclass(slots=True)
class _Sighting:
    """When a notice was last given, and whether it had been given before."""

    at: float
    is_repeated: bool = False
    is_logged: bool = False

    def rank(self, now: float) -> tuple[bool, bool, float]:
        """Return a key by which a real mistake, which recurs, outranks a flood of single ones."""
        return self.at > now - RECENT_SECONDS, self.is_repeated, self.at


_last_seen: Final[dict[str, _Sighting]] = {}
_lines_paid_at = -inf  # By this time, the lines written so far will have kept the log's pace.


def notice(message: str) -> None:
    """Note a sign of a wrong set-up. It is logged once for as long as it is remembered."""
    global _lines_paid_at
    now, message = monotonic(), message[:LONGEST]
    if seen := _last_seen.get(message):
        seen.at, seen.is_repeated = now, True
    else:
        if len(_last_seen) >= MOST:
            del _last_seen[min(_last_seen, key=lambda each: _last_seen[each].rank(now))]
        seen = _last_seen[message] = _Sighting(now)
    if not seen.is_logged and _lines_paid_at <= now + (MOST - 1) * LINE_SECONDS:
        seen.is_logged, _lines_paid_at = True, max(_lines_paid_at, now) + LINE_SECONDS
        log.warning("%s", printable(message))


def recent() -> list[str]:
    """Return the notices of the last minute that matter most."""
    now = monotonic()
    best = nlargest(MOST_REPORTED, _last_seen.items(), lambda each: each[1].rank(now))
    return [printable(message) for message, seen in best if seen.at > now - RECENT_SECONDS]
