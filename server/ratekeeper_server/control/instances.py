"""Sums the workers' reports up by instance. Those of release 0.1.0 lack the newer fields."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Final, Literal

from ratekeeper_server.control.findings import Cause, cause_of
from ratekeeper_server.model import LimitName

type Report = dict[str, Any]

SILENT_AFTER: Final = 3.0
LATELY_SECONDS: Final = 10
FAILURES: Final = "unavailable", "degraded", "local", "overflowed"


@dataclass
class Instance:
    """What is known of one instance. Unless it is running, that is how it was when last heard."""

    name: str
    version: str
    status: Literal["running", "stopped", "silent", "unknown"]
    silent_for: float
    workers: int
    uptime: int
    keys: list[str]  # These are the fingerprints of its secret.
    rules_versions: list[str]
    tells_of_reloads: bool
    reload_problems: list[str]
    xds: dict[str, Any]  # If its rules come from a control plane, this is an `xds.Status`.
    notices: list[str]
    is_cut_off: bool  # Redis, or one of its shards, gives it no verdicts.
    redis_error: str  # This is the latest, which need not explain an earlier failure.
    closed: list[LimitName]
    lacks_standby: str  # If its rules need a standby, this may be "missing" or "down".
    unsent: int
    lately: Counter[str]  # These are its FAILURES of the last LATELY_SECONDS.
    last_minute: Counter[str]
    causes: dict[str, list[Cause]]  # Each kind of failure has those of the shortest span with any.


def worker_of(report: Report) -> tuple[str, int]:
    return report.get("instance") or report["name"], report["worker"]


def summed_up(latest: Iterable[Report], minute: list[Report], can_hear: bool) -> list[Instance]:
    """Return the instances, from each worker's latest report and all those of the last minute."""
    workers, history = defaultdict(list), defaultdict(list)
    for report in latest:
        workers[report["name"]].append(report)
    for report in minute:
        history[report["name"]].append(report)
    return [_instance(workers[name], history[name], can_hear) for name in sorted(workers)]


def _instance(latest: list[Report], minute: list[Report], can_hear: bool) -> Instance:
    now, heard_at = time.time(), max(each["heard_at"] for each in latest)
    latest = [each for each in latest if each["heard_at"] > heard_at - SILENT_AFTER]
    running = [each for each in latest if not each.get("stopped")]
    workers = running or latest
    lately = [each for each in minute if each["heard_at"] > now - LATELY_SECONDS]

    def values(field: str) -> list[Any]:
        return sorted({each[field] for each in workers if each.get(field)})

    def joined(field: str) -> list[Any]:
        return [item for each in workers for item in each.get(field, ())]

    errors = [each["redis_error"] for each in (*lately, *workers) if each.get("redis_error")]
    instance = Instance(
        name=workers[0]["name"],
        version=workers[0].get("version", "0.1.0"),
        status="running" if running else "stopped",
        silent_for=round(now - heard_at, 1),
        workers=len(workers),
        uptime=max(each["uptime"] for each in workers),
        keys=values("keys"),
        rules_versions=values("rules"),
        tells_of_reloads=all("reload_problems" in each for each in workers),
        reload_problems=list(dict.fromkeys(joined("reload_problems"))),
        xds=workers[0].get("xds", {}),
        notices=sorted(set(joined("notices"))),
        is_cut_off=bool(values("redis_down")),
        redis_error=errors[-1] if errors else "",
        closed=sorted({(domain, label) for domain, label in joined("closed_here")}),
        lacks_standby=min(values("lacks_standby"), default=""),
        unsent=sum(each.get("unsent", 0) for each in workers),
        lately=_failures(lately),
        last_minute=_failures(minute),
        causes={kind: _causes(kind, lately, minute) for kind in FAILURES},
    )
    if running and instance.silent_for > SILENT_AFTER:
        instance.status = "silent" if can_hear else "unknown"
    return instance


def _causes(kind: str, lately: list[Report], minute: list[Report]) -> list[Cause]:
    """Return the causes that the very reports which counted a kind of failure have named."""
    counted = [each for each in lately if each.get(kind)]
    counted = counted or [each for each in minute if each.get(kind)]
    errors = dict.fromkeys(each["redis_error"] for each in counted if each.get("redis_error"))
    return list(dict.fromkeys(map(cause_of, errors)))


def _failures(reports: list[Report]) -> Counter[str]:
    return Counter({kind: sum(each.get(kind, 0) for each in reports) for kind in FAILURES})
