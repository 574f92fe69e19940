"""Reads the requests of ratekeeper.v1.Limiter."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Final, NamedTuple

from ratekeeper.shared.bounds import MAX_EARLIER, MAX_TOGETHER
from ratekeeper.v1 import limiter_pb2 as pb
from ratekeeper.v1 import undecoded_pb2
from ratekeeper_server.frontends.call import Call
from ratekeeper_server.limiter import Abilities, Options, Origin, Replier, Request, StatedOrigin
from ratekeeper_server.limiter.costs import exact_costs
from ratekeeper_server.memo import Budget, Memo
from ratekeeper_server.model import MAX_COST, MAX_ENTRIES, SECOND_US, Costs, Limit
from ratekeeper_server.rules.inline import inline_limit
from ratekeeper_server.rules.values.attributes import Pair
from ratekeeper_server.text import quoted

_HOLDER: Final = Abilities(can_wait=True, lease_us=60 * SECOND_US)
_CHECKER: Final = replace(_HOLDER, name="a check without `hold`", can_release=False)
_AT_MOST: Final = slice(MAX_ENTRIES + 1)
_NO_OPTIONS: Final = Options()


class _Terms(NamedTuple):
    """All that a check says, but for its attributes. Most checks share a few of these."""

    abilities: Abilities
    domain: bytes
    cost: int
    options: Options | None
    covers: Collection[int]


_known_terms: Final = Memo[bytes, _Terms](Budget(2 << 20, turnover=1))


class Mistake(Exception):
    """The caller has sent something that cannot be right."""


def read_costs(stated: Mapping[str, float]) -> Costs:
    """Raises Mistake."""
    try:
        return exact_costs(stated.items())
    except ValueError as error:
        raise Mistake(error) from None


def read_check(message: bytes, replier: Replier, call: Call) -> tuple[Request, Collection[int]]:
    """Return a check's request, and its `covers`. Raises DecodeError or Mistake."""
    check = undecoded_pb2.CheckRequest.FromString(message)
    pairs = _pairs(check.attributes)
    origin: Origin = call
    if stated := check.traceparent:
        origin = StatedOrigin(stated.encode())
        check.ClearField("traceparent")
        message = check.SerializeToString()  # A receipt restates the check, and should stay short.
    check.ClearField("attributes")
    encoded = check.SerializeToString()
    terms = _known_terms.get(encoded) or _read_terms(encoded, message, replier, call)
    abilities, domain, cost, options, covers = terms
    request = Request(abilities, replier, domain, pairs, None, cost, call.timeout, origin)
    request.options = options
    return request, covers


def read_caller(asked: pb.UsageRequest | pb.PauseRequest, replier: Replier, call: Call) -> Request:
    """Read a request that names limits as a check does. Raises Mistake."""
    check = pb.CheckRequest(
        domain=asked.domain,
        attributes=asked.attributes,
        limit=asked.limit if asked.HasField("limit") else None,
        together=asked.together,
    )
    return read_check(check.SerializeToString(), replier, call)[0]


def _read_terms(encoded: bytes, whole: bytes, replier: Replier, call: Call) -> _Terms:
    """Decode the terms of the check that is `whole`, and keep them if others can share them."""
    check = pb.CheckRequest.FromString(encoded)
    cost = min(check.cost, MAX_COST) if check.HasField("cost") else 1
    options = _options(check, cost)
    if len(check.earlier) > MAX_EARLIER:
        raise Mistake(f"send {MAX_EARLIER} earlier checks at most")
    options.earlier = [_earlier(each, replier, call) for each in check.earlier] or ()
    options.restated = whole if check.estimate else None
    terms = _Terms(
        _HOLDER if check.hold else _CHECKER,
        check.domain.encode(),
        cost,
        None if options == _NO_OPTIONS else options,
        tuple(check.covers),
    )
    if options.earlier or options.together or check.estimate:  # These have the caller's values.
        return terms
    return _known_terms.keep(encoded, terms, 1000 + 40 * len(encoded))


def _pairs(attributes: Sequence[pb.Attribute]) -> list[Pair]:
    return [
        (each.name.encode(), each.value.encode() or each.raw_value) for each in attributes[_AT_MOST]
    ]


def _options(check: pb.CheckRequest, cost: int) -> Options:
    options = Options(
        is_look=not (cost or check.estimate or check.costs),
        is_strict=check.strict,
        costs=read_costs(check.costs),
    )
    if check.HasField("max_delay_ms"):
        options.max_delay_us = check.max_delay_ms * 1000
    if check.HasField("limit"):
        options.inline_limit = _inline_limit(check.domain, check.limit.SerializeToString())
    if check.together:
        options.together = _together(check, options.inline_limit)
    return options


def _earlier(check: pb.CheckRequest, replier: Replier, call: Call) -> Request:
    check.ClearField("earlier")  # Its own earlier checks are in the same list.
    return read_check(check.SerializeToString(), replier, call)[0]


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
