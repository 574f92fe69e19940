"""Receipts for Settle.

A receipt is a stub (a random number and the request itself), then a mark for each count that the
request was charged to. Redis keeps a key for the stub until it is settled, so it works once and
cannot be made up. The marks keep a limit that was added later from getting a refund.
"""

import os
import struct
from collections.abc import Callable
from typing import Final
from zlib import crc32

from google.protobuf.message import DecodeError

from ratekeeper.v1.limiter_pb2 import CheckRequest
from ratekeeper_server.model import DAY_US, OVER, REDEEM, TAKE, Algorithm, Charge, Limit, Outcome
from ratekeeper_server.rules.matching.charges import Match

_RECEIPT: Final = Limit(counter=b"", algorithm=Algorithm.receipt, size=1, period_us=DAY_US)
_HEAD: Final = struct.Struct("<16sI")  # the random number, the request's length


def new_stub(request: CheckRequest) -> bytes:
    encoded = request.SerializeToString()
    return _HEAD.pack(os.urandom(16), len(encoded)) + encoded


def issuing(stub: bytes) -> Charge:
    return _RECEIPT, stub, 1, TAKE


def redeeming(stub: bytes) -> Charge:
    return _RECEIPT, stub, 0, REDEEM


def _mark(limit: Limit, subject: bytes) -> bytes:
    return crc32(limit.algorithm.value + limit.counter + subject).to_bytes(4)


def receipt(stub: bytes, charges: list[Charge], outcomes: list[Outcome]) -> bytes:
    return stub + b"".join(
        _mark(limit, subject)
        for (limit, subject, _, _), outcome in zip(charges, outcomes, strict=False)
        if limit.count_denied or not outcome[0] & OVER
    )


def read(receipt: bytes) -> tuple[bytes, CheckRequest, Callable[[Match], bool]]:
    """The stub, the request, and a test of whether it was charged. Raises ValueError."""
    try:
        end = _HEAD.size + _HEAD.unpack_from(receipt)[1]
        request = CheckRequest.FromString(receipt[_HEAD.size : end])
    except (struct.error, DecodeError):
        raise ValueError from None
    if end > len(receipt):
        raise ValueError
    marks = {receipt[at : at + 4] for at in range(end, len(receipt), 4)}
    return receipt[:end], request, lambda match: _mark(*match) in marks
