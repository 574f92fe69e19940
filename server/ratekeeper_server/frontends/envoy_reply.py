"""Encodes RateLimitResponse.

Building a message object costs as much as all the rest of a decision. Encoded messages merge
when they are joined, so replies are joined from encoded parts, most of them cached.
"""

from collections.abc import Sequence
from functools import lru_cache
from math import lcm
from typing import Final

from google.protobuf.struct_pb2 import Struct, Value

from ratekeeper._wire import field, varint
from ratekeeper.v1.envoy_pb2 import RateLimitResponse as _Reply
from ratekeeper.v1.envoy_pb2 import Unit
from ratekeeper_server.decision import Decision, Reason
from ratekeeper_server.frontends.headers import headers_for
from ratekeeper_server.model import (
    NEVER,
    OVER,
    SECOND_US,
    UNITS_US,
    Charge,
    Limit,
    Outcome,
    Response,
)
from ratekeeper_server.rules.matching.descriptor_tree import Rule

UNIT_LENGTHS_US: Final = {Unit.Value(name.upper()): us for name, us in UNITS_US.items()}

_Status: Final = _Reply.DescriptorStatus
_MAX_UINT32: Final = 2**32 - 1
OK: Final = _Reply(overall_code=_Reply.OK).SerializeToString()
_OVER_LIMIT: Final = _Reply(overall_code=_Reply.OVER_LIMIT).SerializeToString()
_NO_LIMIT: Final = _Reply(statuses=[_Status(code=_Reply.OK)]).SerializeToString()
_BARRED: Final = _Reply(statuses=[_Status(code=_Reply.OVER_LIMIT)]).SerializeToString()
_DEGRADED: Final = _Reply(
    dynamic_metadata=Struct(fields={"degraded": Value(bool_value=True)})
).SerializeToString()
_LEASE_KEY: Final = field(1, b"lease")
_UNLIMITED: Final = _Reply(
    statuses=[_Status(code=_Reply.OK, limit_remaining=_MAX_UINT32)]
).SerializeToString()


def by_descriptor(
    refused: int, rules: list[Rule], charges: list[Charge], outcomes: list[Outcome]
) -> bytes:
    reply = [_OVER_LIMIT if refused else OK]
    index = 0
    for rule in rules:
        if rule.limit:
            reply.append(_status(charges[index][0], outcomes[index]))
            index += 1
        else:
            reply.append(_UNLIMITED if rule.unlimited else _NO_LIMIT)
    return b"".join(reply)


def as_a_whole(decision: Decision, statuses: int) -> bytes:
    if decision.limit is None:
        status, rest = _NO_LIMIT if decision.allowed else _BARRED, _beside_statuses(decision)
    else:
        # Envoy hears only of whole seconds, and at that grain most replies have been seen before.
        flags, left, _, reset_us = decision.outcome
        retry, reset = -(-decision.retry_us // SECOND_US), -(-reset_us // SECOND_US)
        status, rest = _whole(decision.limit, decision.reason, flags, left, retry, reset)
    return rest + status * statuses


@lru_cache(maxsize=2048)
def _whole(
    limit: Limit, reason: Reason, flags: int, left: int, retry: int, reset: int
) -> tuple[bytes, bytes]:
    decision = Decision()
    decision.allowed, decision.reason = reason is Reason.WITHIN_LIMITS, reason
    decision.limit, decision.retry_us = limit, retry * SECOND_US
    decision.outcome = flags, left, decision.retry_us, reset * SECOND_US
    if not decision.allowed:
        decision.response = limit.response
    return _status(limit, decision.outcome), _beside_statuses(decision)


def _beside_statuses(decision: Decision) -> bytes:
    if decision.allowed:
        return OK + _headers(headers_for(decision))
    return _OVER_LIMIT + response(decision.response, headers_for(decision))


def degraded(decision: Decision, statuses: int) -> bytes:
    return as_a_whole(decision, statuses) + _DEGRADED


def _status(limit: Limit, outcome: Outcome) -> bytes:
    flags, left, retry_us, wait_us = outcome
    over = flags & OVER and not limit.shadow
    if over and not limit.peer:
        wait_us = max(wait_us, limit.period_us, 1) if flags & NEVER else retry_us
    # Rounded up, since Envoy drops fractions.
    return _encoded_status(limit, over, left, -(-wait_us // SECOND_US))


@lru_cache(maxsize=4096)
def _encoded_status(limit: Limit, over: int, left: int, seconds: int) -> bytes:
    remaining = b"\x18" + varint(min(left, _MAX_UINT32))  # field 3
    return field(2, _code_and_limit(limit)[over] + remaining + _reset(seconds))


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
def _reset(seconds: int) -> bytes:
    duration = b"\x08" + varint(seconds)
    return b"\x22%c%b" % (len(duration), duration)  # field 4


def _headers(headers: Sequence[tuple[str, str]]) -> bytes:
    return b"".join(
        [field(3, _header_key(name) + field(2, text.encode())) for name, text in headers]
    )


@lru_cache(maxsize=1024)
def _header_key(name: str) -> bytes:
    return field(1, name.encode())


def response(wanted: Response, headers: Sequence[tuple[str, str]]) -> bytes:
    return _headers(headers) + _body_and_status(wanted)


@lru_cache(maxsize=1024)
def _body_and_status(wanted: Response) -> bytes:
    reply = _Reply(raw_body=wanted.body.encode())
    if wanted.status != 429:
        # The protocol has no field for it. Envoy's local_reply_config can read it from here.
        reply.dynamic_metadata["status"] = wanted.status
    return reply.SerializeToString()


def lease(lease_id: str) -> bytes:
    """dynamic_metadata {fields {key: "lease", value {string_value}}}"""
    return field(6, field(1, _LEASE_KEY + field(2, field(3, lease_id.encode()))))
