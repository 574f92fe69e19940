"""Sums up the outcomes of a request's charges in one answer."""

from enum import IntEnum
from typing import Final

from ratekeeper_server.model import (
    BANNED,
    NEVER,
    OVER,
    REFUSED,
    SECOND_US,
    TAKE,
    Algorithm,
    Charge,
    Limit,
    OnFailure,
    Outcome,
    Response,
)


class Reason(IntEnum):
    """As in limiter.proto."""

    WITHIN_LIMITS = 0
    NO_LIMIT = 1
    RATE = 2
    CONCURRENCY = 3
    BANNED = 4
    NEVER_FITS = 5
    DENIED = 6
    TOO_LARGE = 7
    TOO_LATE = 8
    UNAVAILABLE = 9  # `on_failure` decided, since Redis could not


_WITHIN_LIMITS: Final = Reason.WITHIN_LIMITS


class Decision:
    """Unless it says otherwise, a request that met no limit."""

    allowed = True
    reason = Reason.NO_LIMIT
    limit: Limit | None = None  # the enforced one that refused for longest, or has the least left
    outcome: Outcome = 0, 0, 0, 0  # of that limit
    retry_us = 0
    delay_us = 0
    response = Response()


def refusal(reason: Reason, response: Response) -> Decision:
    decision = Decision()
    decision.allowed, decision.reason, decision.response = False, reason, response
    return decision


DENIAL: Final = refusal(Reason.DENIED, Response(403))


def too_large(what: object) -> Decision:
    return refusal(Reason.TOO_LARGE, Response(body=f"The rate-limit check has more than {what}.\n"))


def _degraded(allowed: bool) -> Decision:
    decision = refusal(Reason.UNAVAILABLE, Response(503))
    decision.allowed = allowed
    decision.retry_us = 0 if allowed else SECOND_US
    return decision


_BY_POLICY: Final = {OnFailure.allow: _degraded(True), OnFailure.deny: _degraded(False)}


def by_policy(charges: list[Charge]) -> Decision | None:
    """The verdict without Redis, if the request's limits give one."""
    if any(action != TAKE for _, _, _, action in charges):
        return None
    policies = [
        limit.on_failure
        for limit, _, _, _ in charges
        if not limit.shadow and limit.algorithm is not Algorithm.receipt
    ]
    return _BY_POLICY.get(max(policies, default=OnFailure.allow))


def decide(charges: list[Charge], outcomes: list[Outcome]) -> Decision:
    decision = Decision()
    if not charges:
        return decision
    refused = outcomes[0][0] & REFUSED
    best, longest_us, needed = None, 0, 0
    for index, (limit, _, cost, _) in enumerate(charges):
        if limit.shadow:
            continue
        flags, left, wait_us, _ = outcome = outcomes[index]
        rank = (flags & OVER, flags & NEVER, wait_us) if refused else (0, 0, -left)
        if best is None or rank > best:
            best, decision.limit, decision.outcome, needed = rank, limit, outcome, cost
        if wait_us > longest_us:
            longest_us = wait_us
    if refused and decision.limit:
        flags = decision.outcome[0]
        decision.allowed, decision.response = False, decision.limit.response
        if flags & NEVER:
            decision.reason = Reason.NEVER_FITS
        else:
            usual = Reason.RATE if decision.limit.period_us else Reason.CONCURRENCY
            if (
                decision.limit.algorithm is Algorithm.leaky_bucket
                and 0 < needed <= decision.outcome[1]
            ):
                usual = Reason.TOO_LATE
            decision.reason = Reason.BANNED if flags & BANNED else usual
            decision.retry_us = longest_us
    else:
        decision.reason, decision.delay_us = _WITHIN_LIMITS, longest_us
    return decision
