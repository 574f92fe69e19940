"""Encodes RateLimitResponse.

Building a message object costs as much as all the rest of a decision. Encoded messages merge
when they are joined, so replies are joined from encoded parts, most of them cached.
"""

from functools import lru_cache
from math import lcm
from typing import Final

from ratekeeper.v1.envoy_pb2 import RateLimitResponse as _Reply
from ratekeeper.v1.envoy_pb2 import Unit
from ratekeeper_server.frontends.varint import varint
from ratekeeper_server.model import NEVER, OVER, SECOND_US, UNITS_US, Limit, Outcome
from ratekeeper_server.rules.descriptor_tree import Rule

UNIT_LENGTHS_US: Final = {Unit.Value(name.upper()): us for name, us in UNITS_US.items()}

_Status: Final = _Reply.DescriptorStatus
_MAX_UINT32: Final = 2**32 - 1
_OK: Final = _Reply(overall_code=_Reply.OK).SerializeToString()
_OVER_LIMIT: Final = _Reply(overall_code=_Reply.OVER_LIMIT).SerializeToString()
_NO_LIMIT: Final = _Reply(statuses=[_Status(code=_Reply.OK)]).SerializeToString()
_UNLIMITED: Final = _Reply(
    statuses=[_Status(code=_Reply.OK, limit_remaining=_MAX_UINT32)]
).SerializeToString()


def verdict(refused: bool, rules: list[Rule], outcomes: list[Outcome]) -> bytes:
    reply = [_OVER_LIMIT if refused else _OK]
    index = 0
    for rule in rules:
        limit = rule.limit
        if limit is None:
            reply.append(_UNLIMITED if rule.unlimited else _NO_LIMIT)
            continue
        flags, left, retry_us, wait_us = outcomes[index]
        index += 1
        over = flags & OVER and not limit.shadow
        if over and not limit.peer:
            wait_us = max(wait_us, limit.period_us, 1) if flags & NEVER else retry_us
        status = (
            _code_and_limit(limit)[over]
            + _remaining(left)
            + _reset(-(-wait_us // SECOND_US))  # rounded up, since Envoy drops fractions
        )
        reply += _status_of_length(len(status)), status
    return b"".join(reply)


@lru_cache(maxsize=16_384)
def _code_and_limit(limit: Limit) -> list[bytes]:
    """The start of a status within the limit, and of one over it."""
    stated = _Reply.RateLimit(name=limit.name)
    count = limit.size
    if limit.period_us:
        # Envoy has no unit below the second.
        period_us = lcm(limit.period_us, SECOND_US)
        count = limit.count * (period_us // limit.period_us)
        unit_us, stated.unit = max(
            (us, unit) for unit, us in UNIT_LENGTHS_US.items() if period_us % us == 0
        )
        if period_us > unit_us:
            stated.unit_multiplier.value = min(period_us // unit_us, _MAX_UINT32)
    stated.requests_per_unit = min(count, _MAX_UINT32)
    codes = _Reply.OK, _Reply.OVER_LIMIT
    return [_Status(code=code, current_limit=stated).SerializeToString() for code in codes]


@lru_cache(maxsize=4096)
def _status_of_length(length: int) -> bytes:
    return b"\x12" + varint(length)  # field 2


@lru_cache(maxsize=4096)
def _remaining(count: int) -> bytes:
    return b"\x18" + varint(min(count, _MAX_UINT32))  # field 3


@lru_cache(maxsize=4096)
def _reset(seconds: int) -> bytes:
    duration = b"\x08" + varint(seconds)
    return b"\x22%c%b" % (len(duration), duration)  # field 4


def lease(lease_id: str) -> bytes:
    reply = _Reply()
    reply.dynamic_metadata["lease"] = lease_id
    return reply.SerializeToString()


def refusal(body: str) -> bytes:
    return _Reply(overall_code=_Reply.OVER_LIMIT, raw_body=body.encode()).SerializeToString()
