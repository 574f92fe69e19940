"""Gathers the billing days of accounts that share a counter, and words where they differ.

Such a counter's month can end on each of those days, so it grants more than one quota a month.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from heapq import nsmallest
from typing import Final

from ratekeeper_server.text import quoted

_MOST_NAMED: Final = 5
_MOST_LIMITS: Final = 5


class BillingDays:
    """The days on which accounts start the month of each counter that they may share."""

    def __init__(self) -> None:
        # The keys are a limit's name, and then the counter's owner, such as `org=acme`.
        self.by_limit: dict[str, dict[str, Sequence[int]]] = defaultdict(dict)
        self._differing: dict[str, set[str]] = defaultdict(set)

    def add(self, limit: str, owner: str, day: int) -> None:
        owners = self.by_limit[limit]
        if day not in (days := owners.get(owner, ())):
            owners[owner] = (*days, day)
            if days:
                self._differing[limit].add(owner)

    def merge(self, by_limit: Mapping[str, Mapping[str, Sequence[int]]]) -> None:
        """Add what another has gathered, since an organisation's keys may be in several calls."""
        for limit, owners in by_limit.items():
            known = self.by_limit[limit]
            for owner, days in owners.items():
                # Most owners are new and have one day, or repeat it, and so need no more work.
                if known.setdefault(owner, days) != days or len(days) > 1:
                    known[owner] = sorted({*known[owner], *days})
                    if len(known[owner]) > 1:
                        self._differing[limit].add(owner)

    def warnings(self) -> list[str]:
        """Return a sentence for each of the first few limits in which days differ."""
        found = [self._warning(limit) for limit in nsmallest(_MOST_LIMITS, self._differing)]
        if more := len(self._differing) - len(found):
            found.append(f"billing days also differ in {more:,} more of the limits")
        return found

    def _warning(self, limit: str) -> str:
        owners, days = self._differing[limit], self.by_limit[limit]
        named = [
            f"{quoted(owner) if owner else 'everyone'} ({', '.join(map(str, sorted(days[owner])))})"
            for owner in nsmallest(_MOST_NAMED, owners)
        ]
        more = f" and {len(owners) - len(named):,} more" if len(owners) > len(named) else ""
        return (
            f"accounts that share a counter of {quoted(limit)} have different billing days, and "
            f"so can get more than one quota a month: {', '.join(named)}{more}"
        )
