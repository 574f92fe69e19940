"""Receipts, with which a request's estimated cost is settled.

A receipt is a stub (a random number and the request itself), then a mark for each count that the
request was charged to. Redis keeps a key for the stub until it is settled, so it works once and
cannot be made up. The marks keep a limit that was added later from getting a refund.
"""

import os
import struct
from typing import Final, NamedTuple
from zlib import crc32

from ratekeeper_server.charges import OVER, REDEEM, TAKE, UNJUDGED, Charge, Charges, Outcome
from ratekeeper_server.model import DAY_US, Algorithm, Costs, Limit

_RECEIPT: Final = Limit(counter=b"", algorithm=Algorithm.receipt, size=1, period_us=DAY_US)
_HEAD: Final = struct.Struct("<16sI")  # It has the random number, and the request's length.


class Receipt(NamedTuple):
    """A receipt that a caller has brought back."""

    stub: bytes
    marks: set[bytes]

    @property
    def restated(self) -> bytes:
        """The request, as its front end encoded it."""
        return self.stub[_HEAD.size :]

    def covers(self, limit: Limit, subject: bytes) -> bool:
        return _mark(limit, subject) in self.marks

    def redeeming(self) -> Charge:
        return _RECEIPT, self.stub, 0, REDEEM


def is_settled(limit: Limit, cost: int, costs: Costs) -> bool:
    """Return whether only the settlement may change what an estimate took from this limit.

    Otherwise only a report may, so that no cost is given back twice. Beside named costs, the
    plain cost of 1 is no estimate, and `refund_on` gives it back.
    """
    is_plain_one = bool(costs) and cost == 1 and not limit.counts and "" not in costs
    return limit.follows_cost and not limit.count_on and not (is_plain_one and limit.refund_on)


def new_stub(restated: bytes) -> bytes:
    return _HEAD.pack(os.urandom(16), len(restated)) + restated


def issuing(stub: bytes) -> Charge:
    return _RECEIPT, stub, 1, TAKE


def _mark(limit: Limit, subject: bytes) -> bytes:
    return crc32(limit.algorithm.value + limit.counter + subject).to_bytes(4)


def write(stub: bytes, charges: Charges, outcomes: list[Outcome]) -> bytes:
    plan, subjects, _ = charges
    return stub + b"".join(
        _mark(limit, subject)
        for limit, subject, outcome in zip(plan.limits, subjects, outcomes, strict=True)
        if limit is not _RECEIPT
        and (limit.count_denied or not outcome[0] & OVER)
        and not outcome[0] & UNJUDGED
    )


def read(receipt: bytes) -> Receipt:
    """Raises ValueError."""
    if len(receipt) < _HEAD.size or (end := _HEAD.size + _HEAD.unpack_from(receipt)[1]) > len(
        receipt
    ):
        raise ValueError("this is not a receipt")
    return Receipt(receipt[:end], {receipt[at : at + 4] for at in range(end, len(receipt), 4)})
