"""Sums the workers' reports up for the dashboard, one report at a time."""

from collections import Counter, defaultdict
from typing import Any, Final

from ratekeeper_server.control.instances import Report
from ratekeeper_server.model import LimitName

MOST_CALLERS: Final = 20  # This bounds each list of callers, in a report and on the page.
BULK: Final = "limits", "callers", "shadow_callers", "denied_callers", "attributes"
"""These fields make up most of a report's size, and health is judged without them."""

_EVENTS: Final = "unmatched", "unavailable", "degraded", "local", "overflowed"


class Seconds:
    """The requests of each second, and what each limit said of them."""

    def __init__(self) -> None:
        self._totals: dict[int, Counter[str]] = defaultdict(Counter)
        self._limits: dict[int, dict[LimitName, tuple[int, int, int]]] = defaultdict(dict)

    def add(self, report: Report) -> None:
        totals, limits = self._totals[report["at"]], self._limits[report["at"]]
        totals.update({kind: report.get(kind, 0) for kind in (*_EVENTS, "waiting_limits")})
        totals.update(report["requests"] if "requests" in report else _from_decisions(report))
        for domain, limit, allowed, refused, shadow in report["limits"]:
            had = limits.get((domain, limit), (0, 0, 0))
            limits[domain, limit] = had[0] + allowed, had[1] + refused, had[2] + shadow

    def listed(self) -> list[dict[str, Any]]:
        """Return the seconds in order. Each one's `limits` is lazy, so an encoder can pause."""
        return [
            {"at": at, **totals, "limits": (name + row for name, row in self._limits[at].items())}
            for at, totals in sorted(self._totals.items())
        ]


def _from_decisions(report: Report) -> dict[str, int]:
    """Release 0.1.0 counts no requests. Its limits' decisions stand in, and are marked as such."""
    rows = report["limits"]
    allowed, refused, shadow = (sum(row[column] for row in rows) for column in (2, 3, 4))
    return {
        "allowed": allowed + report["unmatched"],
        "refused": refused,
        "shadow": shadow,
        "by_decisions": allowed + refused,
    }


class Callers:
    """Those whom the limits and the access lists refused, and whom shadow limits would have."""

    def __init__(self) -> None:
        self._refused: Counter[tuple[str, str, str]] = Counter()
        self._shadowed: Counter[tuple[str, str, str]] = Counter()
        self._attributes: dict[str, Any] = {}

    def add(self, report: Report) -> None:
        self._attributes |= report.get("attributes", {})
        for field, counts in (
            ("callers", self._refused),
            ("denied_callers", self._refused),
            ("shadow_callers", self._shadowed),
        ):
            for domain, limit, caller, count in report.get(field, ()):
                counts[domain, limit, caller] += count

    def listed(self) -> dict[str, Any]:
        """Return the most refused callers. For an access list, the limit's name is empty."""
        return {"callers": self._most(self._refused), "shadow_callers": self._most(self._shadowed)}

    def _most(self, counts: Counter[tuple[str, str, str]]) -> list[dict[str, Any]]:
        return [
            {"domain": domain, "limit": limit, "caller": caller, "refused": count}
            | {"attributes": self._attributes.get(caller)}
            for (domain, limit, caller), count in counts.most_common(MOST_CALLERS)
        ]
