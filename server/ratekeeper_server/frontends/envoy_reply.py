"""Encodes RateLimitResponse.

Building a message object costs as much as all the rest of a decision. Encoded messages merge
when they are joined, so replies are joined from encoded parts, most of them cached.
"""

from collections.abc import Sequence
from functools import lru_cache
from math import lcm
from typing import Final

from google.protobuf.struct_pb2 import Struct, Value

from ratekeeper.shared.wire import field, varint
from ratekeeper.v1.envoy_pb2 import RateLimitResponse as _Reply
from ratekeeper.v1.envoy_pb2 import Unit
from ratekeeper_server.charges import NEVER, OVER, Outcome
from ratekeeper_server.frontends.headers import DEGRADED, Headers, headers_for
from ratekeeper_server.limiter import Verdict
from ratekeeper_server.memo import Budget, Memo
from ratekeeper_server.model import SECOND_US, UNITS_US, Limit, Response
from ratekeeper_server.rules.matching.matcher import DescriptorRule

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


_replies: Final = Memo[tuple[object, ...], bytes](Budget(2 << 20, turnover=0))


def encode(verdict: Verdict, statuses: int) -> bytes:
    """Encode the reply to a request with this many descriptors."""
    if verdict.rules is not None:
        reply = _by_descriptor(verdict, verdict.rules)
    elif limit := verdict.limit:
        # The descriptors were one request, so each reports its tightest limit. Envoy hears only of
        # whole seconds, and at that grain most replies have been made before.
        flags, left, wait_us, reset_us, _ = verdict.outcome
        gist: tuple[object, ...] = (
            limit,
            left,
            -wait_us // SECOND_US,
            -reset_us // SECOND_US,
            statuses,
            verdict.degraded,
        )
        if not verdict.allowed:
            gist += flags, verdict.reason, -verdict.retry_us // SECOND_US
        if limit.headers == "all" or not (reply := _replies.get(gist, b"")):
            reply = _code_and_headers(verdict.allowed, headers_for(verdict))
            reply += _status(limit, verdict.outcome) * statuses
            if limit.headers != "all":
                _replies.keep(gist, reply, 300 + len(reply))
    else:
        reply = _code_and_headers(verdict.allowed, headers_for(verdict))
        reply += (_NO_LIMIT if verdict.allowed else _BARRED) * statuses
    if verdict.degraded:
        reply += _DEGRADED
    if not verdict.allowed:
        return reply + _body_and_status(verdict.response)
    return reply + _lease(verdict.token) if verdict.lease or verdict.ticket else reply


def _by_descriptor(verdict: Verdict, rules: Sequence[DescriptorRule]) -> bytes:
    reply = OK if verdict.allowed else _OVER_LIMIT
    if verdict.response.headers or verdict.degraded:
        marks = DEGRADED[:1] if verdict.degraded else ()
        reply = _code_and_headers(verdict.allowed, verdict.response.headers + marks)
    limits, outcomes, position = verdict.charges[0].limits, verdict.outcomes, 0
    for rule in rules:
        if rule.limit:
            reply += _status(limits[position], outcomes[position])
            position += 1
        else:
            reply += _UNLIMITED if rule.unlimited else _NO_LIMIT
    return reply


def _status(limit: Limit, outcome: Outcome) -> bytes:
    flags, left, wait_us, reset_us, _ = outcome
    over = flags & OVER and not limit.shadow
    if over and not limit.peer:
        reset_us = max(reset_us, limit.period_us, 1) if flags & NEVER else wait_us
    # This is rounded up, since Envoy drops fractions.
    return _encoded_status(limit, over, left, -(-reset_us // SECOND_US))


@lru_cache(maxsize=4096)
def _encoded_status(limit: Limit, over: int, left: int, seconds: int) -> bytes:
    remaining = b"\x18" + varint(min(left // limit.unit, _MAX_UINT32))  # field 3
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
    stated.requests_per_unit = min(count // limit.unit, _MAX_UINT32)
    codes = _Reply.OK, _Reply.OVER_LIMIT
    return [_Status(code=code, current_limit=stated).SerializeToString() for code in codes]


@lru_cache(maxsize=4096)
def _reset(seconds: int) -> bytes:
    duration = b"\x08" + varint(seconds)
    return b"\x22%c%b" % (len(duration), duration)  # field 4


def _code_and_headers(allowed: bool, headers: Headers) -> bytes:
    encoded = [field(3, _header_key(name) + field(2, text.encode())) for name, text in headers]
    return (OK if allowed else _OVER_LIMIT) + b"".join(encoded)


@lru_cache(maxsize=1024)
def _header_key(name: str) -> bytes:
    return field(1, name.encode())


@lru_cache(maxsize=1024)
def _body_and_status(wanted: Response) -> bytes:
    reply = _Reply(raw_body=wanted.body.encode())
    if wanted.status != 429:
        # The protocol has no field for it. Envoy's local_reply_config can read it from here.
        reply.dynamic_metadata["status"] = wanted.status
    return reply.SerializeToString()


def _lease(lease_id: str) -> bytes:
    """Encode `dynamic_metadata {fields {key: "lease", value {string_value}}}`."""
    return field(6, field(1, _LEASE_KEY + field(2, field(3, lease_id.encode()))))
