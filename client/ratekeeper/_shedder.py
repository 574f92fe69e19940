"""Drops the least important requests while this process stays too busy. It needs no service."""

import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Final

EASY: Final = 0.7  # Below this utilisation, shedding falls.
BUSY: Final = 0.8  # Above this it rises. Between the two it holds, so that it does not flap.


class Priority(IntEnum):
    """How much a request matters to a Shedder, which drops the lowest priority first."""

    TEST = 0
    """Test traffic, which is dropped first."""
    READ = 1
    """The middleware's default for GET, HEAD and OPTIONS."""
    WRITE = 2
    """The middleware's default for the other methods."""
    CRITICAL = 3
    """Requests that are never dropped."""


class Shedder:
    """Drops the least important requests while this process stays overloaded.

    It protects one process and needs no service, whereas a limit shares capacity out among callers.
    Give it to a RateLimitMiddleware, or call `admits` and `working` yourself.
    """

    def __init__(
        self,
        capacity: int | None = None,
        *,
        start_after: float = 30,
        ramp: float = 120,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """Make a shedder, to be shared by all the requests of a process.

        capacity: how many requests this process can work on at once, such as its threads. Without
            it, utilisation is the share of one core that the process uses.
        start_after: the seconds of full load before anything is dropped.
        ramp: the further seconds until all but critical requests are dropped.
        clock: returns the time in seconds. Tests may replace it.

        Raises ValueError if a number is out of range.
        """
        if (capacity is not None and capacity < 1) or start_after < 0 or ramp <= 0:
            raise ValueError(
                "capacity must be at least 1, start_after at least 0, and ramp above 0"
            )
        self.utilisation = 0.0
        """How busy the process was when it was last measured, from 0 to 1."""
        self._capacity, self._ramp, self._clock = capacity, ramp, clock
        self._level = self._rest = -start_after / ramp
        self._lock = threading.Lock()
        self._in_progress = 0
        self._request_seconds = 0.0
        self._counted_at = self._judged_at = clock()
        self._busy_when_judged = self._busy_seconds()

    def _busy_seconds(self) -> float:
        return self._request_seconds / self._capacity if self._capacity else time.process_time()

    def _update(self, change: int) -> None:
        with self._lock:
            now = self._clock()
            self._request_seconds += self._in_progress * (now - self._counted_at)
            self._in_progress += change
            self._counted_at = now
            elapsed = now - self._judged_at
            if elapsed < min(1, self._ramp / 100):
                return
            busy = self._busy_seconds()
            self.utilisation = use = min(max((busy - self._busy_when_judged) / elapsed, 0), 1)
            self._judged_at, self._busy_when_judged = now, busy
            if use > BUSY:
                self._level += (use - BUSY) / (1 - BUSY) * elapsed / self._ramp
            elif use < EASY:
                self._level -= (EASY - use) / EASY * elapsed / self._ramp
            self._level = min(max(self._level, self._rest), 1)

    def drop_chance(self, priority: Priority) -> float:
        """Return the share of a priority's requests that is being dropped, from 0 to 1.

        Each priority is wholly dropped before the next is touched.
        """
        return min(max(self._level * Priority.CRITICAL - priority, 0), 1)

    def admits(self, priority: Priority) -> bool:
        """Return whether to serve a request. If so, do its work within `working`."""
        self._update(0)
        return self._level <= 0 or random.random() >= self.drop_chance(priority)

    @contextmanager
    def working(self) -> Iterator[None]:
        """Count a request as using some of `capacity` during a `with` block."""
        self._update(1)
        try:
            yield
        finally:
            self._update(-1)
