"""Remembers the inline limits that a request has paid, so that no later check charges one again."""

from collections.abc import Hashable
from functools import lru_cache
from typing import NamedTuple

from ratekeeper._codec import encode_paid, pairs_of
from ratekeeper._costs import price_of
from ratekeeper._passage import service_of
from ratekeeper._types import Attributes, ConfigurationError, Decision, Limit
from ratekeeper.fastapi._plans import Terms, name_of

type Part = tuple[Attributes, Limit]
"""A part is an inline limit, with the attributes that name its bucket."""


class Payment(NamedTuple):
    """What one check has put into one bucket."""

    terms: Terms
    part: Part
    decision: Decision

    def covers(self, later: Terms) -> bool:
        """Return whether a later check of this bucket surely has nothing to add."""
        paid, due = self.terms.cost, later.cost
        return paid == due or (isinstance(paid, int) and isinstance(due, int) and paid > due)

    def encoded(self) -> bytes:
        """Encode the payment as an earlier check, which the service takes off a later one."""
        (attributes, limit), terms = self.part, self.terms
        return encode_paid(terms.client.domain, attributes, limit, price_of(terms.cost))


class Ledger(dict[Hashable, list[Payment]]):
    """A request's payments into each bucket."""

    def add(self, terms: Terms, parts: list[Part], decision: Decision) -> None:
        for part in parts:
            self.setdefault(_bucket(terms, part), []).append(Payment(terms, part, decision))

    def split(
        self, terms: Terms, parts: list[Part], has_rules: bool
    ) -> tuple[list[Part], list[Payment], list[Payment]]:
        """Return the parts still to check, the payments that suffice, and those to add to.

        Raises ConfigurationError if no charge would make a bucket's count right.
        """
        due: list[Part] = []
        whole: list[Payment] = []
        short: list[Payment] = []
        for part in parts:
            paid = self.get(_bucket(terms, part), [])
            if paid and paid[0].part[1] != part[1]:
                name = name_of(part[1])
                raise ConfigurationError(f"two different inline limits have the name `{name}`")
            if enough := [each for each in paid if each.covers(terms)]:
                whole += enough
            else:
                due.append(part)
                short += paid
        # The route settles through one decision, which must then stand for all of the estimate.
        if terms.estimate and (met := whole + short):
            first = met[0]
            is_alike = first.terms.estimate and first.terms.cost == terms.cost
            is_one_check = all(each.decision is first.decision for each in met)
            if due or has_rules or not (is_alike and is_one_check):
                raise ConfigurationError(
                    f"an earlier dependency has charged the limit `{name_of(first.part[1])}`, so "
                    "this one cannot estimate it; state it once, or with the same cost and limits"
                )
        return due, whole, short


def _bucket(terms: Terms, part: Part) -> Hashable:
    attributes, limit = part
    return service_of(terms.client), _counter(limit), frozenset(pairs_of(attributes))


@lru_cache(maxsize=256)
def _counter(limit: Limit) -> tuple[str, str]:
    """Return a limit's name and algorithm, by which the service keeps its counts."""
    spelt = "".join(filter(str.isalpha, limit.algorithm.lower()))
    return name_of(limit), spelt or ("tokenbucket" if limit.rate else "semaphore")
