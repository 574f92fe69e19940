"""What the limiter has decided since it was last asked. A request only adds to plain numbers."""

from collections import Counter
from copy import copy
from typing import Final

from ratekeeper_server.charges import (
    FORCE,
    OVER,
    REFUSED,
    TAKE,
    UNJUDGED,
    Charges,
    Kind,
    Outcome,
    Plan,
)
from ratekeeper_server.model import Limit

_CALLER_BYTES: Final = 256 << 10
_CHECK: Final = Kind.CHECK  # Reading an enum's member is slow.


class Sample[K](dict[K, int]):
    """Counts callers. A flood fills it up, but those who come most tend to get in first."""

    __slots__ = ("_room",)

    def __init__(self) -> None:
        self._room = _CALLER_BYTES

    def add(self, caller: K, size: int = 0) -> None:
        if caller in self:
            self[caller] += 1
        elif self._room > 0:
            self._room -= 200 + size
            self[caller] = 1


class Row:
    """One limit's results. Each request adds to one of the first five."""

    __slots__ = ("allowed", "hits", "near", "near_below", "other", "refused", "shadow")

    def __init__(self, limit: Limit) -> None:
        self.allowed = 0
        self.near = 0  # These were allowed, with over 80% in use.
        self.refused = 0
        self.shadow = 0  # These would have been refused.
        self.other = 0  # These were refused by another limit.
        self.hits = [0, 0, 0]  # This is cost beyond 1 each: within, near and over the limit.
        self.near_below = limit.size - limit.size * 4 // 5


class Tally:
    """Counts verdicts for the metrics, the log and the dashboard."""

    def __init__(self) -> None:
        self._clear()

    def _clear(self) -> None:
        self.requests = 0  # These needed Redis.
        self.passed = self.stopped = 0  # The limits let these requests through, or refused them.
        self.unmatched = 0
        self.events: Counter[str] = Counter()  # These are the rarer ones.
        self.rows: dict[Limit, Row] = {}
        self._rows_by_plan: dict[Plan, list[Row]] = {}
        self.refused = Sample[tuple[Limit, bytes]]()
        self.shadowed = Sample[tuple[Limit, bytes]]()  # A shadow limit would have refused these.
        self.denied = Sample[tuple[bytes, int]]()  # Each is a domain and an address.

    def take(self) -> Tally:
        """Hand the counts over, and start again."""
        taken = copy(self)
        self._clear()
        return taken

    def record_denial(self, domain: bytes, address: int) -> None:
        self.events["denied"] += 1
        self.denied.add((domain, address))

    def record(self, charges: Charges, outcomes: list[Outcome]) -> None:
        plan, subjects, costs = charges
        rows = self._rows_by_plan.get(plan) or self._rows_of(plan)
        if has_others := costs is not plan.ones:
            self._record_hits(rows, charges, outcomes)
        position, is_shadowed = -1, False
        for row in rows:
            position += 1
            flags, left, _, _, _ = outcomes[position]
            if has_others and plan.actions[position]:
                continue
            if not flags:
                if left < row.near_below:
                    row.near += 1
                else:
                    row.allowed += 1
            elif not flags & OVER:
                row.other += not flags & UNJUDGED
            elif (limit := plan.limits[position]).shadow:
                row.shadow += 1
                is_shadowed = True
                self.shadowed.add((limit, subjects[position]), len(subjects[position]))
            elif not flags & REFUSED:  # This quota is spent, but another has room.
                row.shadow += 1
            else:
                row.refused += 1
                self.refused.add((limit, subjects[position]), len(subjects[position]))
        if plan.kind is _CHECK:  # A report or a late charge belongs to a request that was counted.
            if outcomes[0][0] & REFUSED:
                self.stopped += 1
            else:
                self.passed += 1
                if is_shadowed:
                    self.events["shadowed"] += 1

    def _rows_of(self, plan: Plan) -> list[Row]:
        for limit in plan.limits:
            if limit not in self.rows:
                self.rows[limit] = Row(limit)
        rows = self._rows_by_plan[plan] = [self.rows[limit] for limit in plan.limits]
        return rows

    def _record_hits(self, rows: list[Row], charges: Charges, outcomes: list[Outcome]) -> None:
        plan, _, costs = charges
        for row, action, cost, outcome in zip(rows, plan.actions, costs, outcomes, strict=True):
            if action in (TAKE, FORCE) and not outcome[0] & UNJUDGED:
                flags, left, _, _, _ = outcome
                row.hits[2 if flags & OVER else left < row.near_below] += cost - (action == TAKE)
