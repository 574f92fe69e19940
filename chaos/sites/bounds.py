"""Compares what reached the application with what the limits allow."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import inf

from chaos.record import Period
from chaos.sites.plan import ESTIMATE, QUOTA, SLOTS, TRUE_COST, Arrival, Visit

_NEED_NO_REDIS = "login", "denied"  # The service refuses these for as long as it answers at all.


@dataclass(frozen=True)
class Leeway:
    """When a fault excuses the visits that were under way. By default it excuses none."""

    unchecked: Period | None = None  # They may pass, unless the service can refuse without Redis.
    unasked: Period | None = None  # They may pass, whatever their kind.
    turned_away: Period | None = None  # They may get an error, although their limit has room.
    slots_lost: Period | None = None  # Each may leave its slot taken until the lease ends.

    def lets_pass(self, visit: Visit) -> bool:
        is_unchecked = visit.kind not in _NEED_NO_REDIS and _touches(self.unchecked, visit)
        return is_unchecked or _touches(self.unasked, visit)


@dataclass(frozen=True)
class Counts:
    """What Redis holds in the end. A count is None if the entrance cannot add to it."""

    slots_taken: int | None = None
    budget_used: int | None = None


@dataclass
class Findings:
    """What one fault let through, and which bounds it broke."""

    reached: int
    excused: int  # These passed a limit with no room, and the fault's leeway allows it.
    violations: list[str]
    are_counts_right: bool  # If not, they may still become right by a late release or settlement.


_Passed = Sequence[tuple[Visit, Arrival]]


def _touches(period: Period | None, visit: Visit) -> bool:
    return period is not None and period.touches(visit)


def check(
    visits: Sequence[Visit], arrivals: Sequence[Arrival], leeway: Leeway, counts: Counts
) -> Findings:
    """Judge one fault. The `spent` limit was used up before the first of these visits."""
    by_id = {visit.id: visit for visit in visits}
    passed = [(by_id[each.id], each) for each in arrivals if each.id in by_id]
    unexcused = [each for each in passed if not leeway.lets_pass(each[0])]
    has_slots = counts.slots_taken is not None
    wrong = _past_limits(visits, unexcused, has_slots)
    excused = _past_limits(visits, passed, has_slots).total() - wrong.total()

    wrong["of the flood passed a spent limit"] = sum(not each.id for each in arrivals)
    wrong["reached the application twice"] = len(passed) - len({visit for visit, _ in passed})
    wrong["were turned away with room left"] = sum(
        visit.kind == "browse" and visit.status != 200 and not _touches(leeway.turned_away, visit)
        for visit in visits
    )
    violations = [f"{number} {what}" for what, number in wrong.items() if number]
    wrong_counts = list(_wrong_counts(visits, passed, leeway, counts))
    return Findings(len(arrivals), excused, violations + wrong_counts, not wrong_counts)


def _past_limits(visits: Sequence[Visit], passed: _Passed, has_slots: bool) -> Counter[str]:
    """Count the visits that passed a limit with no room, by what they did."""
    banned_at: dict[str, float] = {}
    for visit in visits:
        if visit.kind == "guess" and visit.status == 429:
            banned_at[visit.user] = min(visit.ended, banned_at.get(visit.user, inf))
    exports = [arrival for visit, arrival in passed if visit.kind == "export"]

    wrong: Counter[str] = Counter()
    admitted: Counter[tuple[str, str]] = Counter()
    for visit, arrival in passed:
        admitted[visit.kind, visit.user] += 1
        if visit.kind in ("quota", "login") and admitted[visit.kind, visit.user] > QUOTA:
            wrong[f"passed a spent {visit.kind} limit"] += 1
        elif visit.kind == "spent":
            wrong["passed a spent limit"] += 1
        elif visit.kind == "denied":
            wrong["passed from a denied address"] += 1
        elif visit.kind == "guess" and visit.sent > banned_at.get(visit.user, inf):
            wrong["passed a ban"] += 1
        elif visit.kind == "export" and has_slots:
            at_once = sum(other.came <= arrival.came < other.left for other in exports)
            wrong["passed with every slot taken"] += at_once > SLOTS
    return wrong


def _wrong_counts(
    visits: Sequence[Visit], passed: _Passed, leeway: Leeway, counts: Counts
) -> Iterator[str]:
    may_leak = sum(each.kind == "export" and _touches(leeway.slots_lost, each) for each in visits)
    if counts.slots_taken is not None and counts.slots_taken > may_leak:
        yield f"{counts.slots_taken} slots never came back, where {may_leak} may be lost"
    if counts.budget_used is not None:
        # A check without a verdict has no receipt, and may have been charged its estimate.
        degraded = [arrival.is_degraded for visit, arrival in passed if visit.kind == "generate"]
        least = TRUE_COST * degraded.count(False)
        most = least + ESTIMATE * degraded.count(True)
        if not least <= counts.budget_used <= most:
            yield f"the budget holds {counts.budget_used}, and not from {least} to {most}"
