"""Lines up the calls of one process, so that only the first of them asks the service.

A turn in a leaky bucket cannot be given back. If a thousand tasks each took one and were then
cancelled, every process would wait for those turns to pass. They would also all poll at once.
"""

import heapq
import threading
from collections.abc import Hashable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from math import inf
from time import monotonic
from weakref import WeakKeyDictionary, WeakValueDictionary

from ratekeeper._base import BaseClient, Session


class Line:
    """The calls of one process that wait for one bucket, and what they know of it."""

    def __init__(self) -> None:
        self.yields_until = -inf  # Until then, the waiters of other processes go first.
        self.paused_until = -inf  # This is the end of the pauses that the process has asked for.
        self.unshared_until = -inf  # This is the end of those that the service did not take.
        self._places: dict[Future[None], None] = {}
        self._lock = threading.Lock()

    @contextmanager
    def place(self) -> Iterator[Future[None]]:
        """Stand in line for the block. The future is done once all those ahead have left."""
        place: Future[None] = Future()
        place.set_running_or_notify_cancel()  # Only leaving the block gives a place up.
        try:
            with self._lock:
                self._places[place] = None
                self._call_first()
            yield place
        finally:
            with self._lock:
                self._places.pop(place, None)
                self._call_first()

    def _call_first(self) -> None:
        first = next(iter(self._places), None)
        if first and not first.done():
            first.set_result(None)


class Lines:
    """The lines of one client. Each lasts while a call uses it or its times matter."""

    def __init__(self) -> None:
        self._lines: WeakValueDictionary[Hashable, Line] = WeakValueDictionary()
        self._kept: list[tuple[float, int, Line]] = []
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Line:
        with self._lock:
            while self._kept and self._kept[0][0] < monotonic():
                heapq.heappop(self._kept)
            return self._lines.setdefault(key, Line())

    def keep(self, line: Line, seconds: float) -> float:
        """Keep a line for that long, and return until when."""
        until = monotonic() + seconds
        with self._lock:
            heapq.heappush(self._kept, (until, id(line), line))
        return until


_by_session: WeakKeyDictionary[Session, Lines] = WeakKeyDictionary()


def lines_of(client: BaseClient) -> Lines:
    """Return the lines that a client's transports share. A forked child starts with none."""
    return _by_session.setdefault(client._connected(), Lines())
