"""Decides how the service meets more calls than it can decide.

A gateway lets a request in when its check fails, so refusing calls is the last resort. First the
calls wait in the queue. Past `PAUSE_BACKLOG` we stop reading, which slows the callers down. A call
whose deadline comes first is answered by its limits' `on_failure`. Only when even those answers
keep coming too late, or calls keep waiting unread past their timeout, are calls refused unread, so
that the others are decided in time.
"""

from math import inf
from time import monotonic
from typing import Final

PAUSE_BACKLOG: Final = 4096
_LASTING_SECONDS: Final = 0.5  # Late answers that end sooner than this come from a burst.
_CALM_SECONDS: Final = 0.2  # The overload is over after this long without a sign of it.
# In an overload, calls are refused behind this many, or after this share of their timeout.
_SHEDDING_BACKLOG: Final = 120
_SHEDDING_WAIT: Final = 0.2


class Overload:
    """Remembers whether answers have been missing their callers' timeouts."""

    def __init__(self) -> None:
        self._began = self._last_sign = -inf
        self._longest_timeout = 0.0

    def note_late_answer(self, timeout: float) -> None:
        now = monotonic()
        if now > self._last_sign + _CALM_SECONDS:
            self._began, self._longest_timeout = now, 0.0
        self._last_sign = now
        self._longest_timeout = max(self._longest_timeout, timeout)

    def must_shed(self, backlog: int, timeout: float, waited: float) -> bool:
        """Return whether calls that have waited so long unread could not be answered in time."""
        if waited > timeout:
            self.note_late_answer(timeout)
        is_behind = backlog > _SHEDDING_BACKLOG or waited > timeout * _SHEDDING_WAIT
        # Callers state what is left of their timeout, so equal settings arrive a little apart.
        if not is_behind or timeout > 1.5 * self._longest_timeout:
            return False
        now = monotonic()
        has_lasted = self._last_sign > self._began + _LASTING_SECONDS
        if not has_lasted or now > self._last_sign + _CALM_SECONDS:
            return False
        self._last_sign = now
        return True
