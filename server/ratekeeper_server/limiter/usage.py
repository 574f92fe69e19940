"""What a caller has used of its limits."""

from typing import NamedTuple

from ratekeeper_server.charges import BANNED, Outcome
from ratekeeper_server.limiter.verdict import Verdict
from ratekeeper_server.model import Limit
from ratekeeper_server.standby.shares import share_of


class Usage(NamedTuple):
    """One bucket's state. The amounts are in the units of the rule file, and times in seconds."""

    name: str
    used: float  # It is above `limit` if late charges, or a lower plan, have made it so.
    remaining: float
    limit: float
    reset_after: float  # This is the time until nothing is used, or until a fixed window ends.
    period: float  # It is 0 for a concurrency limit.
    decimals: int
    banned_for: float
    shadow: bool
    override: str  # It is rate, exempt, block, or empty. The last two count nothing.


def usage_of(verdict: Verdict) -> list[Usage]:
    """Read the verdict of `Limiter.inspect`."""
    return list(map(usage, verdict.charges[0].limits, verdict.outcomes, strict=True))


def within_share(whole: Usage, limit: Limit, instances: int) -> Usage:
    """Return a degraded look's usage as it stands against this instance's share of the limit."""
    share = limit.amount(share_of(limit, instances).size)
    return whole._replace(limit=share, remaining=max(min(share - whole.used, whole.remaining), 0))


def usage(limit: Limit, outcome: Outcome) -> Usage:
    flags, left, wait_us, reset_us, _ = outcome
    return Usage(
        name=limit.name or limit.label,
        used=limit.amount(limit.size - left),
        remaining=limit.amount(0 if flags & BANNED else max(left, 0)),
        limit=limit.amount(limit.size),
        reset_after=reset_us / 1e6,
        period=limit.period_us / 1e6,
        decimals=limit.decimals,
        banned_for=wait_us / 1e6 if flags & BANNED else 0.0,
        shadow=limit.shadow and limit.override != "exempt",
        override=limit.override,
    )
