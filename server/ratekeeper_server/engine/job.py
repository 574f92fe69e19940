"""A request on its way through the engine."""

from dataclasses import dataclass
from typing import Final

from ratekeeper_server.model import SECOND_US, Charge, Outcome

PATIENCE: Final = 0.8  # the share of a caller's timeout after which we answer without Redis


class Job:
    """One request. A front end subclasses this to hear the result, which comes exactly once."""

    __slots__ = ("charges", "deadline", "holds", "max_delay_us", "waiting")

    lease_us = 600 * SECOND_US  # long, because a gateway cannot renew

    charges: list[Charge]
    deadline: float
    holds: list[bytes] | None
    max_delay_us: float  # needed only by requests that may meet a leaky bucket
    waiting: bool

    def decided(self, outcomes: list[Outcome]) -> bool:
        """Pass the result on, and return whether the caller was still there."""
        return True

    def failed(self, reason: str) -> None:
        """No verdict could be had. The request may or may not have been counted."""


@dataclass(slots=True)
class Counts:
    requests: int = 0  # that needed Redis
    failures: int = 0
    unmatched: int = 0
