"""Prometheus metrics, from the totals of all workers."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Final

from prometheus_client import Metric, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    InfoMetricFamily,
)
from prometheus_client.registry import Collector

from ratekeeper_server.control.memory import fullest
from ratekeeper_server.engine.stats import BATCH_BOUNDS, LATENCY_BOUNDS
from ratekeeper_server.model import LimitName
from ratekeeper_server.monitoring.state import State
from ratekeeper_server.monitoring.totals import INLINE_NAME, RESULTS, UNSENT, Key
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


@dataclass
class Snapshot:
    """The totals and the rules at the moment of one scrape."""

    totals: Counter[Key]
    rules: LiveRules

    def by_limit(self) -> dict[tuple[str, str], Counter[str]]:
        """Return each limit's counts of RESULTS and EXTRA_HITS."""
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
    state: State
    more: Callable[[Snapshot], Iterable[Metric]] | None

    async def scrape(self) -> bytes:
        of_redis = [] if self.state.engine.is_down else await self._ask_redis()
        now = Snapshot(self.summed(), self.rules)
        families = chain(self._families(now, self._closed()), self._gauges(now), of_redis)
        # With thousands of limits this would stall decisions.
        return await asyncio.to_thread(generate_latest, _Families(families))

    async def _ask_redis(self) -> list[Metric]:
        """Return the figures that Redis tells. A scrape must not fail for lack of them."""
        families: list[Metric] = []
        with suppress(StoreError):
            used, cap = await fullest(self.store)
            for name, meaning, value in (
                ("used", "The memory in use on the fullest server", used),
                ("cap", "The cap of that server, or 0 if none is known", cap),
            ):
                families.append(GaugeMetricFamily(f"ratekeeper_redis_{name}_bytes", meaning, value))
            if (evicted := await self.store.evicted_keys()) is not None:
                meaning = "Keys that Redis dropped for lack of memory"
                families.append(
                    CounterMetricFamily("ratekeeper_redis_evicted_keys", meaning, evicted)
                )
        return families

    def _closed(self) -> set[LimitName]:
        """Return the closed limits. Callers name those outside the rules, which share a label."""
        known = self.rules.current.limits
        return {name if name in known else INLINE_NAME for name in self.state.closed_limits()}

    def _gauges(self, now: Snapshot) -> list[Metric]:
        unsent = "Buckets whose use during an outage is not yet added to Redis", now.totals[UNSENT]
        gauges = self.state.gauges() | {"unsent_buckets": unsent}
        return [GaugeMetricFamily(f"ratekeeper_{name}", *each) for name, each in gauges.items()]

    def _families(self, now: Snapshot, closed: set[LimitName]) -> Iterator[Metric]:
        rows = now.by_limit()
        decisions = CounterMetricFamily(
            "ratekeeper_decisions", "What each limit said", labels=["domain", "limit", "result"]
        )
        for name, row in rows.items():
            for result in RESULTS:
                decisions.add_metric([*name, result], row[result])
        yield decisions
        by_name = GaugeMetricFamily(
            "ratekeeper_limit_closed", "Whether it makes no new keys", labels=["domain", "limit"]
        )
        for name in rows.keys() | closed:
            by_name.add_metric(name, name in closed)
        yield by_name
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
        if self.more:
            yield from self.more(now)
