"""What the engine has done since it was last asked. The hot path only adds to plain numbers."""

from bisect import bisect_left
from collections import Counter
from typing import Final

from ratekeeper_server.model import FORCE, OVER, REFUSED, TAKE, Charge, Limit, Outcome

LATENCY_BOUNDS: Final = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.02, 0.05, 0.25, 1.0)
BATCH_BOUNDS: Final = (1, 2, 4, 8, 16, 32, 64, 128)
_CALLER_BYTES: Final = 256 << 10


class Row:
    """One limit's results. Each request adds to one of the first five."""

    __slots__ = ("allowed", "hits", "near", "near_below", "other", "refused", "shadow")

    def __init__(self, limit: Limit) -> None:
        self.allowed = 0
        self.near = 0  # allowed, with over 80% in use
        self.refused = 0
        self.shadow = 0  # would have been refused
        self.other = 0  # refused by another limit
        self.hits = [0, 0, 0]  # of cost beyond 1 for each request: within, near and over the limit
        self.near_below = limit.size - limit.size * 4 // 5


class Histogram:
    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, value)] += times
        self.sum += value * times


class Tally:
    def __init__(self) -> None:
        self._clear()

    def _clear(self) -> None:
        self.requests = 0  # that needed Redis
        self.unmatched = 0
        self.totals: Counter[str] = Counter()  # of rarer events
        self.rows: dict[Limit, Row] = {}
        self.latency = Histogram(LATENCY_BOUNDS)
        self.batches = Histogram(BATCH_BOUNDS)
        # Under a flood this fills up, but those who are refused most tend to get in first.
        self.refused: dict[tuple[Limit, bytes], int] = {}
        self._room = _CALLER_BYTES

    def take(self) -> "Tally":
        """Hand the counts over, and start again."""
        taken = Tally()
        vars(taken).update(vars(self))
        self._clear()
        return taken

    def record(self, charges: list[Charge], outcomes: list[Outcome]) -> None:
        rows, index = self.rows, 0
        for limit, subject, cost, action in charges:
            flags, left, _, _ = outcomes[index]
            index += 1
            row = rows.get(limit) or rows.setdefault(limit, Row(limit))
            if cost != 1 or action:
                if action not in (TAKE, FORCE):
                    continue
                kind = 2 if flags & OVER else left < row.near_below
                row.hits[kind] += cost - (action == TAKE)
                if action:
                    continue
            if not flags:
                if left < row.near_below:
                    row.near += 1
                else:
                    row.allowed += 1
            elif not flags & OVER:
                row.other += 1
            elif limit.shadow or not flags & REFUSED:
                row.shadow += 1
            else:
                row.refused += 1
                caller = limit, subject
                if caller in self.refused:
                    self.refused[caller] += 1
                elif self._room > 0:
                    self._room -= 200 + len(subject)
                    self.refused[caller] = 1
