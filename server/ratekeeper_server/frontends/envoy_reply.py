"""Encodes RateLimitResponse.

Building a message object costs as much as all the rest of a decision. Encoded messages merge
when they are joined, so replies are joined from encoded parts, most of them cached.
"""

from functools import lru_cache
from math import lcm
from typing import Final

from google.protobuf.duration_pb2 import Duration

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
    reply = _OVER_LIMIT if refused else _OK
    index = 0
    for rule in rules:
        if rule.limit:
            reply += _status(rule.limit, outcomes[index])
            index += 1
        else:
            reply += _UNLIMITED if rule.unlimited else _NO_LIMIT
    return reply


def _status(limit: Limit, outcome: Outcome) -> bytes:
    flags, remaining, retry_us, wait_us = outcome
    over = flags & OVER and not limit.shadow
    if over and not limit.peer:
        wait_us = max(wait_us, limit.period_us, 1) if flags & NEVER else retry_us
    # Envoy drops fractions of a second, so round up. Field 3 is limit_remaining.
    status = b"%b\x18%b%b" % (
        _code_and_limit(limit, over),
        varint(remaining if remaining < _MAX_UINT32 else _MAX_UINT32),
        _reset(-(-wait_us // SECOND_US)),
    )
    return b"\x12%b%b" % (varint(len(status)), status)  # field 2, statuses


@lru_cache(maxsize=16_384)
def _code_and_limit(limit: Limit, over: int) -> bytes:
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
    return _Status(
        code=_Reply.OVER_LIMIT if over else _Reply.OK, current_limit=stated
    ).SerializeToString()


@lru_cache(maxsize=4096)
def _reset(seconds: int) -> bytes:
    return _Status(duration_until_reset=Duration(seconds=seconds)).SerializeToString()


def lease(lease_id: str) -> bytes:
    reply = _Reply()
    reply.dynamic_metadata["lease"] = lease_id
    return reply.SerializeToString()


def refusal(body: str) -> bytes:
    return _Reply(overall_code=_Reply.OVER_LIMIT, raw_body=body.encode()).SerializeToString()
