"""The limits that the standby counts in place of a rule's own.

The same script runs there, so these only have other numbers. Their subject is the digest of the
bucket's key in the shared Redis, which is all that a ticket knows of a caller too.
"""

from dataclasses import replace
from functools import lru_cache
from typing import Final

from ratekeeper_server.model import MAX_COST, Algorithm, Limit

# The other instances may never hear of a slot's release, so it must not be held for long.
LONGEST_LEASE_US: Final = 60_000_000


@lru_cache(maxsize=16_384)
def share_of(limit: Limit, instances: int) -> Limit:
    """Return one instance's part of a limit. It bans nobody, since it is not the whole limit."""
    size = min(max(limit.size // instances, limit.unit), limit.size)
    is_bucket = limit.algorithm.is_bucket
    return Limit(
        counter=b"",
        is_hashed=True,
        on_standby=limit.algorithm is Algorithm.semaphore,
        algorithm=limit.algorithm,
        size=size,
        reserved=limit.reserved // instances,
        # A longer period divides a bucket's rate exactly, where a smaller count would be rounded.
        count=limit.count
        if is_bucket or not limit.period_us
        else size + limit.reserved // instances,
        period_us=limit.period_us * instances if is_bucket else limit.period_us,
        lease_us=min(limit.lease_us, LONGEST_LEASE_US),
        calendar=limit.calendar,
        has_cases=limit.has_cases,
        has_start_day=limit.has_start_day,
        count_denied=limit.count_denied,
        quota=limit.quota,
        peer=limit.peer,
    )


def is_added_later(limit: Limit) -> bool:
    """Return whether Redis is told of what a share has admitted.

    A limit on failures is not. Redis would get the reports of successes first, and the attempts
    that they forgive afterwards, and so lock out users who did nothing wrong.
    """
    is_on_failures = 200 in limit.reset_on or 200 in limit.refund_on
    return limit.algorithm is not Algorithm.semaphore and not is_on_failures


@lru_cache(maxsize=16_384)
def unsent_of(limit: Limit, instances: int) -> Limit:
    """Return the counter of what a share has admitted, and the shared Redis does not have yet.

    It forgets as the share does, so it holds only what would still count there.
    """
    share = share_of(limit, instances)
    is_queue = share.algorithm is Algorithm.leaky_bucket
    return replace(
        share,
        counter=b"unsent",
        is_hashed=False,
        algorithm=Algorithm.token_bucket if is_queue else share.algorithm,
        size=MAX_COST,
        reserved=0,
        shadow=True,
        count_denied=False,
        quota=False,
    )


@lru_cache(maxsize=16_384)
def refusal_of(limit: Limit) -> Limit:
    """Return a bucket that is spent for as many milliseconds as it has been charged.

    It depends on the limit's size, so that a refusal does not follow a caller to a larger plan.
    """
    return Limit(
        counter=b"refused %b %d" % (limit.algorithm.value, limit.size),
        algorithm=Algorithm.token_bucket,
        size=1,
        count=1,
        period_us=1000,
    )


@lru_cache(maxsize=16_384)
def late_form(limit: Limit) -> Limit:
    """Return the limit as it takes what the standby admitted, which must earn nobody a ban."""
    return replace(
        limit,
        is_hashed=True,
        block_us=0,
        growing_bans_us=(),
        pausable=False,
        provisional=False,
        on_standby=True,  # If Redis cannot take it, the share must not be charged again.
    )
