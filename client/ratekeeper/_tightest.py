"""Chooses the one set of `RateLimit` headers for a request that has met several limiters."""

import re
from collections.abc import Sequence
from dataclasses import replace
from math import inf
from typing import Final

from ratekeeper._types import Decision, OtherLimit
from ratekeeper._web import Headers

LIMIT_HEADERS: Final = "ratelimit", "ratelimit-policy"
_REMAINING: Final = re.compile(r";\s*r=(\d{1,20})")


def tightest(decisions: Sequence[Decision]) -> Decision:
    """Return the refusal, or else the decision that has the least left."""
    if len(decisions) == 1:
        return decisions[0]
    first, *rest = sorted(decisions, key=_slack)
    if not any(each._others for each in decisions):
        return first
    # The rules ask for all of a request's limits, so those of the other checks are listed too.
    listed = [*first._others]
    for each in rest:
        if each.limit is not None and not each._hides_limits:
            left, refill_after = int(each.remaining or 0), each._refill_after or each.reset_after
            listed += [OtherLimit(each.limit, *each._rate, left, refill_after), *each._others]
    by_name: dict[str, OtherLimit] = {}
    for other in sorted(listed, key=lambda other: other.remaining):
        if other.name != first.limit:
            by_name.setdefault(other.name, other)
    return replace(first, _others=tuple(by_name.values()))


def _slack(decision: Decision) -> tuple[bool, float, float]:
    remaining = inf if decision.remaining is None else decision.remaining
    return decision.allowed, remaining, -decision.reset_after


def tightest_headers(decisions: Sequence[Decision]) -> Headers:
    """Return `RateLimit` and `RateLimit-Policy`, or nothing if there is no limit to show."""
    if not decisions:
        return []
    decision = tightest(decisions)
    headers = decision.headers().items()
    if decision.allowed:
        return list(headers)
    return [each for each in headers if each[0].lower() in LIMIT_HEADERS]


def with_tighter(response: Headers, ours: Headers) -> Headers:
    """Return the headers of a response that has `RateLimit` headers already, with only one set.

    Its own stay if they are a refusal's, or leave no more than ours.
    """
    is_refusal = any(name.lower() == "retry-after" for name, _ in response)
    if _remaining(response) <= _remaining(ours) or (is_refusal and _remaining(response) < inf):
        return response
    return [*(each for each in response if each[0].lower() not in LIMIT_HEADERS), *ours]


def _remaining(headers: Headers) -> float:
    text = ",".join(value for name, value in headers if name.lower() == "ratelimit")
    return min(map(int, _REMAINING.findall(text)), default=inf)
