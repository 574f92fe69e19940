"""Encodes the replies of ratekeeper.v1.Limiter."""

from functools import lru_cache
from typing import Any, Final

from ratekeeper.shared.wire import field, varint
from ratekeeper.v1 import limiter_pb2 as pb
from ratekeeper_server.charges import OVER, Outcome
from ratekeeper_server.frontends.headers import others_of
from ratekeeper_server.limiter import Verdict
from ratekeeper_server.limiter.usage import usage_of
from ratekeeper_server.model import Limit, Response
from ratekeeper_server.rules.matching.matcher import Reads

_HIDES_LIMITS: Final = pb.Decision(hides_limits=True).SerializeToString()


def encode(verdict: Verdict) -> bytes:
    # The fields that every decision has are joined by hand, which is several times faster.
    reply = b"\x08%c\x10%c" % (verdict.allowed, verdict.reason)
    if verdict.limit:
        reply += field(3, _state(verdict.limit, verdict.outcome))
        if verdict.limit.headers == "all":
            reply += b"".join([field(14, _state(*each)) for each in others_of(verdict)])
        elif verdict.limit.headers == "none":
            reply += _HIDES_LIMITS
    plan, _, _ = verdict.charges
    if len(plan.enforced) < len(plan.limits):
        for limit, outcome in zip(plan.limits, verdict.outcomes, strict=True):
            if limit.shadow:
                reply += field(9, _state(limit, outcome))
    rare: dict[str, Any] = {}
    if not verdict.allowed:
        reply += b"\x20" + varint(_ms(verdict.retry_us)) + _response(verdict.response)
        if verdict.counts_refusals:
            rare["counts_refusals"] = True
    elif verdict.delay_us:
        rare["delay_ms"] = _ms(verdict.delay_us)
    if verdict.degraded:
        rare["degraded"] = True
    if verdict.lease:
        rare |= {"lease": verdict.lease, "lease_ms": verdict.lease_ms}
    if verdict.receipt:
        rare["receipt"] = verdict.receipt
    if verdict.ticket:
        rare["ticket"] = verdict.ticket
    return reply + pb.Decision(**rare).SerializeToString() if rare else reply


@lru_cache(maxsize=64)
def encode_incomplete(reads: Reads) -> bytes:
    listed = pb.Reads(version=reads.version, names=map(bytes.decode, reads.names))
    return pb.Decision(reason=pb.Decision.INCOMPLETE, reads=listed).SerializeToString()


def encode_held(verdict: Verdict) -> bytes:
    return pb.LeaseResponse(held=verdict.allowed).SerializeToString()


def encode_settled(verdict: Verdict) -> bytes:
    return pb.SettleResponse(settled=verdict.allowed).SerializeToString()


def encode_reported(verdict: Verdict) -> bytes:
    return pb.ReportResponse(reported=verdict.allowed).SerializeToString()


def encode_usage(verdict: Verdict) -> bytes:
    reply = pb.UsageResponse()
    for each in usage_of(verdict):
        fields = each._asdict()
        for name in "reset_after", "period", "banned_for":
            fields[f"{name}_ms"] = _ms(round(fields.pop(name) * 1e6))
        reply.limits.add(**fields)
    return reply.SerializeToString()


def _ms(duration_us: int) -> int:
    return -(-duration_us // 1000)  # This rounds up, so that nobody comes back early.


def _state(limit: Limit, outcome: Outcome) -> bytes:
    flags, left, wait_us, reset_us, _ = outcome
    terms = _terms(limit)
    if limit.decimals:
        terms += pb.LimitState(exact_remaining=limit.amount(left)).SerializeToString()
        left //= limit.unit
    return b"%b\x10%c\x18%b\x20%b\x38%b" % (
        terms,
        flags & OVER,
        varint(left),
        varint(_ms(reset_us)),
        varint(_ms(wait_us)),
    )


@lru_cache(maxsize=16_384)
def _terms(limit: Limit) -> bytes:
    count = limit.shown_count
    return pb.LimitState(
        name=limit.name, count=count, period_ms=limit.period_us // 1000
    ).SerializeToString()


@lru_cache(maxsize=1024)
def _response(response: Response) -> bytes:
    headers = [pb.Response.Header(name=name, value=value) for name, value in response.headers]
    encoded = pb.Response(
        status=response.status, headers=headers, body=response.body, drop=response.drop
    )
    return pb.Decision(response=encoded).SerializeToString()
