"""The same counts under envoyproxy/ratelimit's Prometheus names, for its dashboards."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Final

from prometheus_client import Metric
from prometheus_client.core import HistogramMetricFamily, UnknownMetricFamily

from ratekeeper_server.engine.stats import LATENCY_BOUNDS
from ratekeeper_server.monitoring.metrics import Snapshot

_UNSAFE: Final = re.compile(r"[:|]|(?<=\d)\.(?=\d)")
_METHOD: Final = {"grpc_method": "ShouldRateLimit"}


def _counter(name: str, samples: list[tuple[dict[str, str], float]]) -> Metric:
    # Untyped, since a counter's name would get `_total`, and theirs have none.
    family = UnknownMetricFamily(f"ratelimit_service_{name}", "As in envoyproxy/ratelimit")
    for labels, value in samples:
        family.add_sample(family.name, labels, value)
    return family


def families(now: Snapshot) -> Iterator[Metric]:
    hits: dict[str, Counter[tuple[str, ...]]] = defaultdict(Counter)
    limits = now.rules.current.limits
    for name, row in now.by_limit().items():
        if limit := limits.get(name):
            levels = [_UNSAFE.sub("_", each) for each in limit.levels or [limit.label]]
            place = limit.domain, *levels[:2]
            near = row["near_limit"] + row["extra_near"]
            within = row["allowed"] + row["refused_by_other"] + row["extra_within"] + near
            over = row["refused"] + row["shadow_refused"] + row["extra_over"]
            hits["total_hits"][place] += within + over
            hits["within_limit"][place] += within
            hits["near_limit"][place] += near
            hits["over_limit"][place] += over
            hits["shadow_mode"][place] += over if limit.shadow else 0
    for kind, counts in hits.items():
        labelled = [
            (dict(zip(("domain", "key1", "key2"), place, strict=False)), float(count))
            for place, count in counts.items()
        ]
        yield _counter(f"rate_limit_{kind}", labelled)

    totals = now.totals
    calls = totals["event", "requests"] + totals["event", "unmatched"]
    yield _counter("total_requests", [(_METHOD, calls)])
    failed = totals["event", "unavailable"]
    yield _counter("should_rate_limit_error", [({"err_type": "redis_error"}, failed)])
    yield _counter("config_load_success", [({}, now.rules.loads)])
    yield _counter("config_load_error", [({}, now.rules.failed_reloads)])
    latency = HistogramMetricFamily(
        "ratelimit_service_response_time_seconds",
        "As in envoyproxy/ratelimit",
        labels=list(_METHOD),
    )
    buckets = now.buckets("latency", LATENCY_BOUNDS)
    latency.add_metric(list(_METHOD.values()), buckets, totals["latency", "sum"])
    yield latency
