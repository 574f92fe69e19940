"""Joins the charges of one request that meets several limiters in an application."""

from collections.abc import Iterable

from ratekeeper_server.charges import REFUND, Charge, Charges, by_column, one_by_one
from ratekeeper_server.model import Algorithm, Limit

type _Counter = tuple[bytes, Algorithm, bytes]


def _counter(limit: Limit, subject: bytes) -> _Counter:
    return limit.counter, limit.algorithm, subject


def joined(parts: Iterable[Charges]) -> Charges:
    """Return the parts as one request, which charges a bucket once however often it is named."""
    charges = [charge for part in parts for charge in one_by_one(part)]
    return by_column({_counter(each[0], each[1]): each for each in charges}.values())


def beyond(charges: Charges, earlier: Iterable[Charges], is_estimate: bool) -> Charges:
    """Return only what the request's earlier checks have not taken already."""
    taken: dict[_Counter, int] = {}
    for limit, subject, cost, _ in (each for part in earlier for each in one_by_one(part)):
        counter = _counter(limit, subject)
        taken[counter] = max(cost, taken.get(counter, 0))
    left: list[Charge] = []
    for limit, subject, cost, action in one_by_one(charges):
        before = taken.get(_counter(limit, subject))
        if before is None or cost > before:
            left.append((limit, subject, cost - (before or 0), action))
        elif is_estimate and limit.follows_cost:
            # A look could refuse the request for its own cost. This only puts it in the receipt.
            left.append((limit, subject, 0, REFUND))
    return by_column(left)
