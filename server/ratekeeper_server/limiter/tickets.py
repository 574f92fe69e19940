"""Tickets, with which a caller reports how a request's response turned out.

A ticket is a random number, and then an item for each bucket that the response may change. It holds
no caller's values and is short whatever the request, so that a gateway can keep it in a variable.
Redis stores nothing for a ticket until a report changes a count. It then notes the number, so that
a repeated report does nothing.
"""

import base64
import os
import struct
from collections.abc import Callable, Iterator
from typing import Final, NamedTuple

from ratekeeper_server.charges import CLEAR, FORCE, ONCE, UNDO, Charge
from ratekeeper_server.model import MAX_COST, UNITS_US, Algorithm, Costs, Limit
from ratekeeper_server.rules.matching.list_rules import REFERENCE_SIZE

MAX_ITEMS: Final = 24  # With the longest lease, these still fit a gateway's buffer of 16 KB.

_REPORT: Final = Limit(
    counter=b"report", algorithm=Algorithm.receipt, size=1, period_us=UNITS_US["hour"]
)
_NUMBER_SIZE: Final = 12
_ITEM: Final = struct.Struct(f"<{REFERENCE_SIZE}s32sQQ?")


class Item(NamedTuple):
    """One bucket's part in a ticket."""

    limit: Limit
    subject: bytes  # This is hashed.
    cost: int  # The request took this, or would have but for `count_on`.
    taken_us: int
    is_open: bool  # The request named no cost for the limit, so the report may.


def write(items: list[Item]) -> str:
    packed = [_ITEM.pack(item.limit.reference, *item[1:]) for item in items]
    return (
        base64.urlsafe_b64encode(os.urandom(_NUMBER_SIZE) + b"".join(packed)).decode().rstrip("=")
    )


def read(ticket: bytes, find: Callable[[bytes], Limit | None]) -> tuple[Charge, list[Item]]:
    """Return the charge that makes a report count once, and the items whose limits still exist.

    Raises ValueError.
    """
    packed = base64.urlsafe_b64decode(ticket + b"==") if len(ticket) < 4000 else b""
    count, rest = divmod(len(packed) - _NUMBER_SIZE, _ITEM.size)
    if rest or not 0 < count <= MAX_ITEMS:
        raise ValueError("this is not a ticket")
    return (_REPORT, packed[:_NUMBER_SIZE], 0, ONCE), list(_items(packed[_NUMBER_SIZE:], find))


def _items(packed: bytes, find: Callable[[bytes], Limit | None]) -> Iterator[Item]:
    for reference, subject, cost, taken_us, is_open in _ITEM.iter_unpack(packed):
        if limit := find(reference):
            yield Item(limit, subject, min(cost, MAX_COST), min(taken_us, 2**52), is_open)


def by_response(
    limit: Limit, cost: int, is_open: bool, status: int, costs: Costs
) -> tuple[int, int] | None:
    """Return the cost and the action of what a response does to a limit, if it does anything."""
    if status in limit.reset_on:
        return 0, CLEAR
    if status in limit.refund_on:
        return (cost, UNDO) if cost else None
    if limit.count_on and status not in limit.count_on:
        return None
    late = limit.price(0, costs) if is_open else cost if limit.count_on else 0
    return (late, FORCE) if late else None
