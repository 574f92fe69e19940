"""From the limits that a request meets to what it is charged."""

from typing import Final, TypeAlias

from ratekeeper_server.model import TAKE, Algorithm, Charge, Limit
from ratekeeper_server.notices import notice

Match: TypeAlias = tuple[Limit, bytes]
"""A limit, and whose count it is."""

_SEMAPHORE: Final = Algorithm.semaphore


class Denied(Exception):
    """The access list refuses the client."""


class TooLarge(Exception):
    """The request has more than this. It gets a refusal, since a gateway lets errors through."""


def taking(matches: list[Match], cost: int, is_look: bool = False) -> list[Charge]:
    return [
        (limit, subject, 0 if is_look else limit.fixed_cost or cost, TAKE)
        for limit, subject in matches
    ]


def adjusting(matches: list[Match], cost: int, action: int) -> list[Charge]:
    return [(limit, subject, cost, action) for limit, subject in matches if limit.follows_cost]


def without_slots(charges: list[Charge], caller: str) -> list[Charge]:
    """For a caller that could not give a slot back: concurrency limits are only looked at."""
    for position, (limit, subject, cost, action) in enumerate(charges):
        if limit.algorithm is _SEMAPHORE and cost:
            charges[position] = limit, subject, 0, action
            if caller:
                notice(
                    f"{caller} met a concurrency limit; it looks at the limit, but takes no slot"
                )
    return charges
