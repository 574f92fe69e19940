"""How the engine has fared since it was last asked."""

from bisect import bisect_left
from collections import Counter
from math import inf
from time import monotonic
from typing import Final

LATENCY_BOUNDS: Final = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.02, 0.05, 0.25, 1.0)
BATCH_BOUNDS: Final = (1, 2, 4, 8, 16, 32, 64, 128)
_RECENT_SECONDS: Final = 10


class Histogram:
    """Counts values by the first bound that they do not exceed."""

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, value)] += times
        self.sum += value * times


class Stats:
    """Gathers the engine's figures for the metrics."""

    def __init__(self) -> None:
        self.events: Counter[str] = Counter()
        self.latency = Histogram(LATENCY_BOUNDS)
        self.batches = Histogram(BATCH_BOUNDS)
        self._failure, self._failed_at = "", -inf

    def note_failure(self, cause: str) -> None:
        """Count a failed call or attempt to connect, and keep its cause for operators."""
        self.events["redis_errors"] += 1
        self._failure, self._failed_at = cause, monotonic()

    def recent_failure(self) -> str:
        """Return the cause of the latest failure, unless that is too old to explain anything."""
        return self._failure if monotonic() < self._failed_at + _RECENT_SECONDS else ""

    def take(self) -> Stats:
        """Hand the figures over, and start again."""
        taken = Stats()
        taken.events, self.events = self.events, taken.events
        taken.latency, self.latency = self.latency, taken.latency
        taken.batches, self.batches = self.batches, taken.batches
        return taken
