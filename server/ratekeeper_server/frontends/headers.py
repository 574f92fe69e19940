"""The headers that an end user gets for a decision."""

from ratekeeper._headers import limit_headers, with_own
from ratekeeper_server.decision import Decision, Reason

_DEGRADED = [("Ratekeeper-Degraded", "1"), ("Retry-After", "1")]


def headers_for(decision: Decision) -> list[tuple[str, str]]:
    limit = decision.limit
    if limit is None:
        is_degraded = decision.reason is Reason.UNAVAILABLE
        return _DEGRADED[: 1 if decision.allowed else 2] if is_degraded else []
    _, left, _, reset_us = decision.outcome
    retry_after = None
    if not decision.allowed:
        # A slot is mostly released long before its lease runs out.
        retry_after = 1 if decision.reason is Reason.CONCURRENCY else decision.retry_us / 1e6
    count = limit.count if limit.period_us else limit.size
    headers = limit_headers(
        limit.name, count, limit.period_us // 1000, left, reset_us / 1e6, retry_after
    )
    return with_own(headers, decision.response.headers)
