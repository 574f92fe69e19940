"""Reads the requests of ratekeeper.v1.Limiter."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Final

from ratekeeper.shared.bounds import MAX_EARLIER, MAX_TOGETHER
from ratekeeper.v1 import limiter_pb2 as pb
from ratekeeper_server.limiter import Abilities, Options, Replier, Request
from ratekeeper_server.limiter.costs import exact_costs
from ratekeeper_server.model import MAX_COST, MAX_ENTRIES, SECOND_US, Costs, Limit
from ratekeeper_server.rules.inline import inline_limit
from ratekeeper_server.rules.values.attributes import Pair
from ratekeeper_server.text import quoted

_HOLDER: Final = Abilities(can_wait=True, lease_us=60 * SECOND_US)
_CHECKER: Final = replace(_HOLDER, name="a check without `hold`", can_release=False)
_AT_MOST: Final = slice(MAX_ENTRIES + 1)


class Mistake(Exception):
    """The caller has sent something that cannot be right."""


def read_costs(stated: Mapping[str, float]) -> Costs:
    """Raises Mistake."""
    try:
        return exact_costs(stated.items())
    except ValueError as error:
        raise Mistake(error) from None


def read_check(check: pb.CheckRequest, replier: Replier, timeout: float) -> Request:
    """Raises Mistake."""
    abilities = _HOLDER if check.hold else _CHECKER
    pairs = _pairs(check.attributes)
    request = Request(abilities, replier, check.domain.encode(), pairs, None, 1, timeout)
    if check.HasField("cost"):
        request.cost = min(check.cost, MAX_COST)
    if (
        check.estimate
        or check.costs
        or not request.cost
        or check.HasField("limit")
        or check.HasField("max_delay_ms")
        or check.together
        or check.earlier
        or check.strict
    ):
        request.options = _options(check, request)
    return request


def read_caller(
    asked: pb.UsageRequest | pb.PauseRequest, replier: Replier, timeout: float
) -> Request:
    """Read a request that names limits as a check does. Raises Mistake."""
    check = pb.CheckRequest(
        domain=asked.domain,
        attributes=asked.attributes,
        limit=asked.limit if asked.HasField("limit") else None,
        together=asked.together,
    )
    return read_check(check, replier, timeout)


def _pairs(attributes: Sequence[pb.Attribute]) -> list[Pair]:
    return [
        (each.name.encode(), each.value.encode() or each.raw_value) for each in attributes[_AT_MOST]
    ]


def _options(check: pb.CheckRequest, request: Request) -> Options:
    options = Options(
        is_look=not (request.cost or check.estimate or check.costs), costs=read_costs(check.costs)
    )
    options.is_strict = check.strict
    if check.estimate:
        options.restated = check.SerializeToString()
    if check.HasField("max_delay_ms"):
        options.max_delay_us = check.max_delay_ms * 1000
    if check.HasField("limit"):
        options.inline_limit = _inline_limit(check.domain, check.limit.SerializeToString())
    if check.together:
        options.together = _together(check, options.inline_limit)
    if len(check.earlier) > MAX_EARLIER:
        raise Mistake(f"send {MAX_EARLIER} earlier checks at most")
    if check.earlier:
        options.earlier = [_earlier(each, request) for each in check.earlier]
    return options


def _earlier(check: pb.CheckRequest, request: Request) -> Request:
    check.ClearField("earlier")  # Its own earlier checks are in the same list.
    return read_check(check, request.replier, request.timeout)


def _together(check: pb.CheckRequest, first: Limit | None) -> list[tuple[Limit, list[Pair]]]:
    if len(check.together) > MAX_TOGETHER:
        raise Mistake(f"send {MAX_TOGETHER + 1} inline limits at most")
    parts = [
        (_inline_limit(check.domain, each.limit.SerializeToString()), _pairs(each.attributes))
        for each in check.together
    ]
    by_counter = {(first.counter, first.algorithm): first} if first else {}
    for limit, _ in parts:
        if by_counter.setdefault((limit.counter, limit.algorithm), limit) is not limit:
            raise Mistake(f"two different inline limits have the name {quoted(limit.name)}")
    return parts


@lru_cache(maxsize=4096)
def _inline_limit(domain: str, encoded: bytes) -> Limit:
    if len(encoded) + len(domain) > 1000:
        raise Mistake("the inline limit is over 1,000 bytes")
    fields = pb.InlineLimit.FromString(encoded).ListFields()
    try:
        return inline_limit(domain, {each.name: str(value) for each, value in fields})
    except ValueError as error:
        raise Mistake(f"bad inline limit: {error}") from None
