"""Counts what a log's lines have, so that a report can say what they lack."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain

from ratekeeper_server.replay.entry import LOCAL_TIME, Fields


class Coverage:
    """Counts the requests that had each field."""

    def __init__(self) -> None:
        self.requests = 0
        self._had: Counter[bytes] = Counter()

    def add(self, lines: Sequence[Fields]) -> None:
        self.requests += len(lines)
        self._had.update(chain.from_iterable(lines))

    def without(self, field: bytes) -> int:
        return self.requests - self._had[field]

    def share(self, count: int) -> str:
        return f"{count:,} of {self.requests:,} requests"

    def warnings(self) -> list[str]:
        if not (count := self._had[LOCAL_TIME]):
            return []
        return [f"HAProxy logs no time zone, so the times of {self.share(count)} were taken as UTC"]
