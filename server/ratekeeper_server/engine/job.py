"""A request on its way through the engine."""

import asyncio
from math import inf
from time import monotonic
from typing import Final

from ratekeeper_server.decision import Decision, by_policy
from ratekeeper_server.engine.tally import Tally
from ratekeeper_server.model import SECOND_US, Charge, Outcome
from ratekeeper_server.store.link import StoreError

PATIENCE: Final = 0.8  # the share of a caller's timeout after which we answer without Redis


class Job:
    """One request. A front end subclasses this to hear the result, which comes exactly once."""

    __slots__ = (
        "charges",
        "deadline",
        "decided_us",
        "holds",
        "max_delay_us",
        "route",
        "submitted",
        "waiting",
    )

    lease_us = 600 * SECOND_US  # long, because a gateway cannot renew
    is_part = False  # of a request; if so, the metrics do not count it

    charges: list[Charge]
    deadline: float
    decided_us: int  # by Redis's clock; set only for a part
    holds: list[bytes] | None
    max_delay_us: float  # needed only by requests that may meet a leaky bucket
    route: int  # on a cluster: its hash tag, and how it must be sent
    submitted: float
    waiting: bool

    def decided(self, outcomes: list[Outcome]) -> bool:
        """Pass the result on, and return whether the caller was still there."""
        return True

    def degraded(self, decision: Decision) -> None:
        """Redis gave no verdict, so the limits' `on_failure` has."""

    def failed(self, reason: str) -> None:
        """No verdict could be had. The request may or may not have been counted."""

    def timeout_left(self) -> float:
        """The timeout that gives it the same deadline if it is submitted again."""
        return (self.deadline - monotonic()) / PATIENCE

    def give_up(self, reason: str, tally: Tally) -> None:
        if decision := by_policy(self.charges):
            tally.totals["degraded"] += 1
            self.degraded(decision)
        else:
            tally.totals["unavailable"] += 1
            self.failed(reason)


class Chore(Job):
    """What is left to do of a request that has been answered."""

    is_part = True

    def give_up(self, reason: str, tally: Tally) -> None:
        pass


class Awaited(Job):
    def __init__(self, is_counted: bool) -> None:
        self.is_part, self.max_delay_us = not is_counted, inf
        self.result: asyncio.Future[list[Outcome]] = asyncio.get_running_loop().create_future()

    def decided(self, outcomes: list[Outcome]) -> bool:
        if not self.result.done():
            self.result.set_result(outcomes)
        return True

    def give_up(self, reason: str, tally: Tally) -> None:
        if not self.result.done():
            self.result.set_exception(StoreError(reason))
