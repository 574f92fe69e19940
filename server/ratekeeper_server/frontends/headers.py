"""The headers that an end user gets for a verdict."""

from functools import lru_cache
from typing import Final

from ratekeeper.shared.headers import limit_headers, with_others, with_own
from ratekeeper_server.charges import UNJUDGED, Outcome
from ratekeeper_server.limiter import Reason, Verdict
from ratekeeper_server.model import SECOND_US, Limit

type Headers = tuple[tuple[str, str], ...]

_MAX_OTHERS: Final = 15  # A gateway has little room for headers.
DEGRADED: Final = ("Ratekeeper-Degraded", "1"), ("Retry-After", "1")


def headers_for(verdict: Verdict) -> Headers:
    limit = verdict.limit
    if limit is None:
        return DEGRADED[: 1 if verdict.allowed else 2] if verdict.degraded else ()
    retry_after = None
    if not verdict.allowed:
        # A slot is mostly released long before its lease runs out.
        is_slot = verdict.reason is Reason.CONCURRENCY
        retry_after = 1 if is_slot else -(-verdict.retry_us // SECOND_US)
    headers = _headers_of(limit, verdict.outcome, retry_after)
    if limit.headers == "none":
        headers = headers[2:]
    elif limit.headers == "all":
        headers = with_others(headers, [_headers_of(*each) for each in others_of(verdict)])
    if verdict.degraded:
        headers += DEGRADED[:1]
    own = verdict.response.headers
    return tuple(with_own(headers, own)) if own else headers


def others_of(verdict: Verdict) -> list[tuple[Limit, Outcome]]:
    """Return the enforced limits beside the verdict's own, each once, with the tightest first."""
    plan, _, _ = verdict.charges
    found: dict[str, tuple[Limit, Outcome]] = {}
    judged = [at for at in plan.enforced if not verdict.outcomes[at][0] & UNJUDGED]
    for at in sorted(judged, key=lambda at: verdict.outcomes[at][1] // plan.limits[at].unit):
        found.setdefault(plan.limits[at].name, (plan.limits[at], verdict.outcomes[at]))
    own = verdict.limit and verdict.limit.name
    return [each for name, each in found.items() if name != own][:_MAX_OTHERS]


def _headers_of(limit: Limit, outcome: Outcome, retry_after: int | None = None) -> Headers:
    """Headers have whole numbers, and at that grain most of them have been made before."""
    _, left, refill_us, reset_us, _ = outcome
    left = left // limit.unit if limit.decimals else left
    return _headers(limit, left, -(-(refill_us or reset_us) // SECOND_US), retry_after)


@lru_cache(maxsize=4096)
def _headers(limit: Limit, left: int, refill_after: int, retry_after: int | None) -> Headers:
    count = limit.shown_count
    period_ms = limit.period_us // 1000
    return tuple(limit_headers(limit.name, count, period_ms, left, refill_after, retry_after))
