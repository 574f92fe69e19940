"""Prometheus metrics, from the totals of all workers."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Final, NamedTuple

from prometheus_client import Metric, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    InfoMetricFamily,
)
from prometheus_client.registry import Collector

from ratekeeper_server.engine.stats import BATCH_BOUNDS, LATENCY_BOUNDS
from ratekeeper_server.monitoring.totals import RESULTS, Key
from ratekeeper_server.rules.live import LiveRules
from ratekeeper_server.store.connection import Store
from ratekeeper_server.store.link import StoreError

_EVENTS: Final = {
    "requests": "Requests that went to Redis",
    "unmatched": "Requests that met no limit",
    "denied": "Requests that the access list refused",
    "too_large": "Requests refused for being past a size limit",
    "unavailable": "Requests that got no verdict",
    "degraded": "Requests that on_failure or the standby decided",
    "local": "Requests that the standby decided because Redis gave no verdict",
    "overflowed": "Requests that the standby decided because Redis had no room for their caller",
    "redis_errors": "Failed calls to Redis, and failed attempts to connect",
    "shed_connections": "Connections whose unread calls were refused under overload",
}
_HISTOGRAMS: Final = {
    "latency": ("latency_seconds", "From a request's queueing to its verdict", LATENCY_BOUNDS),
    "batch": ("batch_size", "Requests in one script call", BATCH_BOUNDS),
}


_GAUGES: Final = {
    "redis_up": "Whether every shard answers",
    "standby_up": "Whether this instance's standby answers",
    "instances": "The instances last heard of, among which the standbys divide a limit",
    "closed_limits": "Limits that make no new keys, because Redis is nearly full",
}


class Condition(NamedTuple):
    """How the worker that answers a scrape finds things. `_GAUGES` describes each."""

    redis_up: bool
    standby_up: bool
    instances: int
    closed_limits: int


@dataclass
class Snapshot:
    """The totals and the rules at the moment of one scrape."""

    totals: Counter[Key]
    rules: LiveRules

    def by_limit(self) -> dict[tuple[str, str], Counter[str]]:
        """For each limit, its counts of RESULTS and EXTRA_HITS."""
        rows: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        for (kind, *rest), count in self.totals.items():
            if kind == "limit":
                domain, label, column = rest
                rows[domain, label][column] = count
        return rows

    def buckets(self, kind: str, bounds: tuple[float, ...]) -> list[tuple[str, float]]:
        counts = accumulate(self.totals[kind, index] for index in range(len(bounds) + 1))
        return list(zip([*map(str, bounds), "+Inf"], counts, strict=True))


@dataclass
class _Families(Collector):
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


@dataclass
class Metrics:
    """Renders the page that Prometheus scrapes."""

    summed: Callable[[], Counter[Key]]
    rules: LiveRules
    store: Store
    condition: Callable[[], Condition]
    more: Callable[[Snapshot], Iterable[Metric]] | None

    async def scrape(self) -> bytes:
        condition = self.condition()
        try:
            evicted = await self.store.evicted_keys() if condition.redis_up else None
        except StoreError:
            evicted = None
        families = self._families(Snapshot(self.summed(), self.rules), condition, evicted)
        # With thousands of limits this would stall decisions.
        return await asyncio.to_thread(generate_latest, _Families(families))

    def _families(
        self, now: Snapshot, condition: Condition, evicted: int | None
    ) -> Iterator[Metric]:
        decisions = CounterMetricFamily(
            "ratekeeper_decisions", "What each limit said", labels=["domain", "limit", "result"]
        )
        for name, row in now.by_limit().items():
            for result in RESULTS:
                decisions.add_metric([*name, result], row[result])
        yield decisions
        for kind, meaning in _EVENTS.items():
            yield CounterMetricFamily(f"ratekeeper_{kind}", meaning, now.totals["event", kind])
        for kind, (metric, meaning, bounds) in _HISTOGRAMS.items():
            buckets, total = now.buckets(kind, bounds), now.totals[kind, "sum"]
            yield HistogramMetricFamily(f"ratekeeper_{metric}", meaning, buckets, total)
        version = {"version": self.rules.current.version}
        yield InfoMetricFamily("ratekeeper_rules", "The rules in force", version)
        yield CounterMetricFamily(
            "ratekeeper_reload_failures", "Reloads refused for bad rules", self.rules.failed_reloads
        )
        for gauge, value in condition._asdict().items():
            yield GaugeMetricFamily(f"ratekeeper_{gauge}", _GAUGES[gauge], value)
        if evicted is not None:
            yield CounterMetricFamily(
                "ratekeeper_redis_evicted_keys",
                "Keys that Redis dropped for lack of memory",
                evicted,
            )
        if self.more:
            yield from self.more(now)
