"""Holds each limit's counts until a report has room for them, so that none is ever dropped."""

from collections import defaultdict
from dataclasses import dataclass
from heapq import nlargest
from itertools import islice
from typing import Final

from ratekeeper_server.limiter.tally import Row
from ratekeeper_server.model import LimitName

# A report has this many of the busiest limits, and then those that have waited longest.
MOST_BUSY: Final = 200
MOST_WAITING: Final = 300

type ReportedRow = tuple[str, str, int, int, int]
"""A report has a limit's domain and label, and what it allowed, refused and would have refused."""


@dataclass(slots=True)
class _Counts:
    allowed: int = 0
    refused: int = 0
    shadow: int = 0


class LimitCounts:
    """The counts that no report has had yet. Only rules have names, so they bound its size."""

    def __init__(self) -> None:
        self._counts: dict[LimitName, _Counts] = defaultdict(_Counts)  # The oldest comes first.

    def __len__(self) -> int:
        return len(self._counts)

    def add(self, name: LimitName, row: Row) -> None:
        counts = self._counts[name]
        counts.allowed += row.allowed + row.near
        counts.refused += row.refused
        counts.shadow += row.shadow

    def take(self) -> list[ReportedRow]:
        """Return the rows of one report, and keep the others for the next."""
        counts = self._counts
        ranks = ((each.refused, each.shadow, each.allowed, name) for name, each in counts.items())
        rows = [self._pop(name) for *_, name in nlargest(MOST_BUSY, ranks)]
        return rows + list(map(self._pop, list(islice(counts, MOST_WAITING))))

    def _pop(self, name: LimitName) -> ReportedRow:
        counts = self._counts.pop(name)
        return *name, counts.allowed, counts.refused, counts.shadow
