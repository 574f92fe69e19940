"""Prometheus metrics. The hot path only adds to plain integers; they are read here."""

from collections.abc import Iterator

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, InfoMetricFamily
from prometheus_client.registry import Collector

from ratekeeper_server.engine import Engine
from ratekeeper_server.rules.live import LiveRules
from ratekeeper_server.store.connection import Store
from ratekeeper_server.store.link import StoreError


class Metrics(Collector):
    def __init__(self, rules: LiveRules, engine: Engine, store: Store):
        self._rules = rules
        self._engine = engine
        self._store = store
        self._evicted: int | None = None

    async def scrape(self) -> bytes:
        try:
            self._evicted = await self._store.evicted_keys()
        except StoreError:
            self._evicted = None
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        version = {"version": self._rules.current.version}
        yield InfoMetricFamily("ratekeeper_rules", "The rules in force", version)
        for name, meaning, value in (
            ("decisions", "Requests that went to Redis", self._engine.tally.requests),
            (
                "unavailable",
                "Requests that got no verdict in time",
                self._engine.tally.totals["unavailable"],
            ),
            ("degraded", "Requests that on_failure decided", self._engine.tally.totals["degraded"]),
            ("unmatched", "Requests that met no limit", self._engine.tally.unmatched),
            ("reload_failures", "Reloads refused for bad rules", self._rules.failed_reloads),
            ("redis_evicted_keys", "Keys that Redis dropped for lack of memory", self._evicted),
        ):
            if value is not None:
                yield CounterMetricFamily(f"ratekeeper_{name}", meaning, value)
