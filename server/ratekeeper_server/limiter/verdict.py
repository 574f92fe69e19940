"""Sums up the outcomes of a request's charges in one answer."""

import time
from collections.abc import Sequence
from enum import IntEnum
from typing import Final

from ratekeeper_server.charges import (
    BANNED,
    NEVER,
    NO_CHARGES,
    NO_OUTCOME,
    OVER,
    REFUSED,
    UNJUDGED,
    Charges,
    Outcome,
    Plan,
)
from ratekeeper_server.model import MAX_COST, SECOND_US, Algorithm, Limit, OnFailure, Response
from ratekeeper_server.rules.matching.matcher import DescriptorRule


class Reason(IntEnum):
    """Why a request got its verdict. limiter.proto has the same numbers, and their meanings."""

    WITHIN_LIMITS = 0
    NO_LIMIT = 1
    RATE = 2
    CONCURRENCY = 3
    BANNED = 4
    NEVER_FITS = 5
    DENIED = 6
    TOO_LARGE = 7
    TOO_LATE = 8
    UNAVAILABLE = 9
    INCOMPLETE = 10


_WITHIN_LIMITS: Final = Reason.WITHIN_LIMITS  # Reading an enum's member is slow.
_MOST: Final = MAX_COST + 1
_USUAL_RESPONSE: Final = Response()


class Verdict:
    """The answer to one request. Most requests pass, so the defaults are those of one that does."""

    __slots__ = (
        *(
            "allowed",
            "charges",
            "degraded",
            "delay_us",
            "lease",
            "lease_ms",
            "limit",
            "outcome",
            "outcomes",
        ),
        *("reason", "receipt", "response", "retry_us", "rules", "ticket"),
    )

    def __init__(
        self,
        limit: Limit | None = None,
        outcome: Outcome = NO_OUTCOME,
        charges: Charges = NO_CHARGES,
        outcomes: Sequence[Outcome] = (),
        rules: Sequence[DescriptorRule] | None = None,
    ) -> None:
        self.allowed = True
        self.reason = _WITHIN_LIMITS
        self.degraded = False  # The standby or a failure policy has decided.
        self.retry_us = 0  # A refused request would pass after this long.
        self.delay_us = 0  # An allowed request must wait this long for its turn.
        self.response = _USUAL_RESPONSE
        self.lease = ""
        self.lease_ms = 0
        self.receipt = b""
        self.ticket = ""
        # This is the enforced limit that refused for longest or, if none did, has the least left.
        self.limit = limit
        self.outcome = outcome
        self.charges = charges
        self.outcomes = outcomes
        self.rules = rules  # If the descriptors were judged one by one, each has its rule here.

    @property
    def counts_refusals(self) -> bool:
        """Whether another refusal could change a count or earn a ban, so none may be cached."""
        return any(
            limit.count_denied or (limit.block_us and not flags & BANNED)
            for limit, (flags, *_) in zip(self.charges[0].limits, self.outcomes, strict=True)
        )

    @property
    def token(self) -> str:
        """What a gateway must bring back at the request's end: the lease and the ticket, if any."""
        return f"{self.lease}.{self.ticket}" if self.ticket else self.lease


def no_limit(rules: Sequence[DescriptorRule] | None = None) -> Verdict:
    verdict = Verdict(rules=rules)
    verdict.reason = Reason.NO_LIMIT
    return verdict


def refusal(reason: Reason, response: Response) -> Verdict:
    verdict = Verdict()
    verdict.allowed, verdict.reason, verdict.response = False, reason, response
    return verdict


def _degraded(allowed: bool) -> Verdict:
    verdict = refusal(Reason.UNAVAILABLE, Response(503))
    verdict.allowed, verdict.degraded = allowed, True
    verdict.retry_us = 0 if allowed else SECOND_US
    return verdict


DENIAL: Final = refusal(Reason.DENIED, Response(403))
BY_POLICY: Final = {OnFailure.allow: _degraded(True), OnFailure.deny: _degraded(False)}


def sum_up(
    charges: Charges, outcomes: list[Outcome], rules: Sequence[DescriptorRule] | None
) -> Verdict:
    plan = charges[0]
    if outcomes[0][0] & REFUSED:
        return _refused(charges, outcomes, rules)
    limit, tightest, least, longest_delay_us = None, NO_OUTCOME, _MOST, 0
    for position in plan.enforced:
        flags, left, _, _, delay_us = outcome = outcomes[position]
        if plan.units:
            left //= plan.units[position]
        if left < least and not flags:  # A quota may be spent although the request passes.
            limit, tightest, least = plan.limits[position], outcome, left
        if delay_us > longest_delay_us:
            longest_delay_us = delay_us
    verdict = Verdict(limit, tightest, charges, outcomes, rules)
    verdict.delay_us = longest_delay_us
    return verdict


def _refused(
    charges: Charges, outcomes: list[Outcome], rules: Sequence[DescriptorRule] | None
) -> Verdict:
    plan, _, costs = charges
    if plan.has_blocks:
        outcomes = list(map(with_end_of_block, plan.limits, outcomes, strict=True))
    best, position, retry_us = (-1, 0, 0), 0, 0
    for at in plan.enforced:
        flags, _, wait_us, _, _ = outcomes[at]
        if (rank := (flags & OVER, flags & NEVER, wait_us)) > best:
            best, position = rank, at
        if wait_us > retry_us and not plan.actions[at]:
            retry_us = wait_us
    limit, outcome = plan.limits[position], outcomes[position]
    verdict = Verdict(limit, outcome, charges, outcomes, rules)
    verdict.allowed, verdict.response = False, limit.response
    verdict.reason = reason = _reason(limit, costs[position], outcome)
    verdict.retry_us = 0 if reason is Reason.NEVER_FITS else retry_us
    return verdict


def _reason(limit: Limit, cost: int, outcome: Outcome) -> Reason:
    flags, left, _, _, _ = outcome
    if flags & NEVER:
        return Reason.NEVER_FITS
    if flags & BANNED:
        return Reason.BANNED
    if 0 < cost <= left and limit.algorithm is Algorithm.leaky_bucket:
        return Reason.TOO_LATE
    return Reason.RATE if limit.period_us else Reason.CONCURRENCY


def by_blocks(plan: Plan) -> list[Outcome]:
    """Return the outcomes of a request that an operator's block refuses, which needs no Redis."""
    is_blocked = [limit.override == "block" for limit in plan.limits]
    if not any(is_blocked):
        return []
    return [(REFUSED | (OVER | NEVER if each else UNJUDGED), 0, 0, 0, 0) for each in is_blocked]


def with_end_of_block(limit: Limit, outcome: Outcome) -> Outcome:
    """Report an override's block that has an end as a ban. Redis sees only a limit of 0."""
    if not limit.blocked_until:
        return outcome
    left_us = max(round((limit.blocked_until - time.time()) * SECOND_US), 1)
    return OVER | REFUSED | BANNED, 0, left_us, left_us, 0
