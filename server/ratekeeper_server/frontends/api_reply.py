"""Encodes ratekeeper.v1.Decision."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from ratekeeper._wire import field, varint
from ratekeeper.v1 import limiter_pb2 as pb
from ratekeeper_server.decision import Decision
from ratekeeper_server.model import BANNED, OVER, Charge, Limit, Outcome, Response
from ratekeeper_server.store.leases import lease_id, lease_ms


def encode(
    decision: Decision,
    charges: Sequence[Charge] = (),
    outcomes: Sequence[Outcome] = (),
    holds: list[bytes] | None = None,
    receipt: bytes = b"",
) -> bytes:
    # The fields that every decision has are joined by hand, which is several times faster.
    reply = b"\x08%c\x10%c" % (decision.allowed, decision.reason)
    if decision.limit:
        reply += field(3, _state(decision.limit, decision.outcome))
    rare: dict[str, Any] = {}
    for (limit, _, _, _), outcome in zip(charges, outcomes, strict=False):
        if limit.shadow:
            reply += field(9, _state(limit, outcome))
        if not decision.allowed and (
            limit.count_denied or (limit.block_us and not outcome[0] & BANNED)
        ):
            rare["counts_refusals"] = True
    if not decision.allowed:
        reply += b"\x20" + varint(_ms(decision.retry_us)) + _response(decision.response)
    elif decision.delay_us:
        rare["delay_ms"] = _ms(decision.delay_us)
    if holds:
        rare |= {"lease": lease_id(holds), "lease_ms": lease_ms(holds)}
    if receipt:
        rare["receipt"] = receipt
    return reply + pb.Decision(**rare).SerializeToString() if rare else reply


def _ms(duration_us: int) -> int:
    return -(-duration_us // 1000)  # up, so that nobody comes back early


def _state(limit: Limit, outcome: Outcome) -> bytes:
    flags, left, _, reset_us = outcome
    return b"%b\x10%c\x18%b\x20%b" % (
        _terms(limit),
        flags & OVER,
        varint(left),
        varint(_ms(reset_us)),
    )


@lru_cache(maxsize=16_384)
def _terms(limit: Limit) -> bytes:
    count = limit.count if limit.period_us else limit.size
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
