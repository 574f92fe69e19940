"""The headers that an end user gets for a verdict."""

from functools import lru_cache
from typing import Final, TypeAlias

from ratekeeper.shared.headers import limit_headers, with_own
from ratekeeper_server.limiter import Reason, Verdict
from ratekeeper_server.model import SECOND_US, Limit

Headers: TypeAlias = tuple[tuple[str, str], ...]

_DEGRADED: Final = ("Ratekeeper-Degraded", "1"), ("Retry-After", "1")


def headers_for(verdict: Verdict) -> Headers:
    if verdict.limit is None:
        is_degraded = verdict.reason is Reason.UNAVAILABLE
        return _DEGRADED[: 1 if verdict.allowed else 2] if is_degraded else ()
    # Headers have whole seconds, and at that grain most of them have been made before.
    _, left, refill_us, _, _ = verdict.outcome
    if verdict.allowed:
        return _headers(verdict.limit, left, -(-refill_us // SECOND_US), None)
    # A slot is mostly released long before its lease runs out.
    is_slot = verdict.reason is Reason.CONCURRENCY
    return _headers(verdict.limit, left, 0, 1 if is_slot else -(-verdict.retry_us // SECOND_US))


@lru_cache(maxsize=4096)
def _headers(limit: Limit, left: int, refill_after: int, retry_after: int | None) -> Headers:
    count = limit.count if limit.period_us else limit.size
    period_ms = limit.period_us // 1000
    headers = limit_headers(limit.name, count, period_ms, left, refill_after, retry_after)
    return tuple(headers if retry_after is None else with_own(headers, limit.response.headers))
