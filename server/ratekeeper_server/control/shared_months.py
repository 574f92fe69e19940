"""Finds the monthly counters that an account shares with others, and its day for each."""

from collections.abc import Iterable
from functools import cache

from ratekeeper_server.control.billing_days import BillingDays
from ratekeeper_server.rules.files.quantities import day_of_month
from ratekeeper_server.rules.matching.list_rules import ListRule
from ratekeeper_server.rules.values.attributes import Pair, comes_from_end_user
from ratekeeper_server.rules.values.spelling import trimmed_and_folded
from ratekeeper_server.text import text_of


class SharedMonths:
    """One domain's limits that start on an account's day, and are not `per` its own key.

    Their conditions are not looked at, since those mostly depend on the request.
    """

    def __init__(self, domain: str, rules: Iterable[ListRule], by: bytes) -> None:
        # Limits that are alike in this would name the same accounts, so the first stands for all.
        alike: dict[object, tuple[str, ListRule]] = {}
        for rule in rules:
            if rule.starts and by not in rule.per and not comes_from_end_user(rule.starts):
                kind = rule.per, rule.starts, rule.ignore_case
                alike.setdefault(kind, (f"{domain}/{rule.limit.name}", rule))
        self._limits = list(alike.values())
        self._day = cache(_day)

    def __bool__(self) -> bool:
        return bool(self._limits)

    def add_days(self, pairs: Iterable[Pair], days: BillingDays) -> None:
        """Add the days of the account that has these attributes."""
        stored = dict(pairs)
        for label, rule in self._limits:
            owner = []
            for name in rule.per:
                if value := stored.get(name):
                    spelt = trimmed_and_folded(value) if rule.ignore_case else value
                    owner.append(name + b"=" + spelt)
            # If the account has none of the `per`, only its requests say whose count it is.
            if owner or not rule.per:
                days.add(label, text_of(b" ".join(owner)), self._day(stored.get(rule.starts, b"")))


def _day(text: bytes) -> int:
    """Return the day as a decision reads it, which is the 1st if it is missing or bad."""
    try:
        return day_of_month(text_of(text))
    except ValueError:
        return 1
