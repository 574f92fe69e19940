"""Compares the verdicts with what the limits allow, and with the counts that Redis ends with.

No limit of the load refills within a run, so each key allows exactly its size.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from chaos.record import ADMITTED, REFUSED, Call, Key, Period


@dataclass
class Findings:
    over_admitted: int = 0
    lost: int = 0  # admitted, but missing from the final counts
    charged_unanswered: int = 0
    violations: list[str] = field(default_factory=list)


def check(
    calls: Sequence[Call],
    size: int,
    used: Mapping[Key, int],
    may_lose: Period | None = None,
    give_back_seconds: float | None = None,
) -> Findings:
    """`may_lose` is when Redis may have forgotten what it was told.

    `give_back_seconds` is for a cluster, where a refused request of several limits takes from some
    for a moment.
    """
    by_key: dict[Key, list[Call]] = defaultdict(list)
    for call in calls:
        for key in call.keys:
            by_key[key].append(call)

    def is_forgiven(call: Call) -> bool:
        return may_lose is not None and may_lose.touches(call)

    def may_have_taken(call: Call, at: Call | None = None) -> bool:
        """Whether it may count against its keys: during another call, or else in the end."""
        if call.outcome != REFUSED:
            return at is None or call.sent <= at.ended
        if give_back_seconds is None or len(call.keys) == 1 or call is at:
            return False
        until = call.ended + give_back_seconds
        if may_lose and call.sent <= may_lose.end and until >= may_lose.start:
            return True  # what Redis forgot may be the giving back
        return at is not None and Period(call.sent, until).touches(at)

    found = Findings()
    for key, asked in by_key.items():
        name = "=".join(key)
        admitted = [call for call in asked if call.outcome == ADMITTED]
        least = sum(not is_forgiven(call) for call in admitted)
        most = sum(map(may_have_taken, asked))
        found.over_admitted += max(len(admitted) - size, 0)
        found.lost += max(min(len(admitted), size) - used[key], 0)
        found.charged_unanswered += max(used[key] - len(admitted), 0)
        if least > size:
            found.violations.append(f"over-admitted: {name} allows {size} and admitted {least}")
        elif used[key] < least:
            found.violations.append(f"lost counts: {name} admitted {least} and holds {used[key]}")
        elif used[key] > most:
            found.violations.append(f"overcharged: {name} holds {used[key]}, not {most} or less")

    for call in calls:
        if call.outcome == REFUSED and not any(
            sum(may_have_taken(other, call) for other in by_key[key]) >= size for key in call.keys
        ):
            found.violations.append(f"refused with room left: {call}")
    return found
