"""Tickets, with which a caller reports how a request's response turned out.

A ticket is a random number, and then an item for each bucket that the response may change. It holds
no caller's values and is short whatever the request, so that a gateway can keep it in a variable.
Redis stores nothing for a ticket until a report changes a count. It then notes the number, so that
a repeated report does nothing.
"""

import base64
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Final, NamedTuple

from ratekeeper_server.charges import CLEAR, FORCE, ONCE, UNDO, Charge
from ratekeeper_server.model import MAX_COST, UNITS_US, Algorithm, Costs, Limit
from ratekeeper_server.rules.matching.list_rules import REFERENCE_SIZE

MAX_ITEMS: Final = 24  # With the longest lease, these still fit a gateway's buffer of 16 KB.
ABANDONED: Final = 499  # As in nginx, the client left before there was a response.

_REPORT: Final = Limit(
    counter=b"report", algorithm=Algorithm.receipt, size=1, period_us=UNITS_US["hour"]
)
_NUMBER_SIZE: Final = 12
_ITEM: Final = struct.Struct(f"<{REFERENCE_SIZE}s32sQQ??")


class Item(NamedTuple):
    """One bucket's part in a ticket."""

    limit: Limit
    subject: bytes  # This is hashed.
    cost: int  # The request took this, or would have but for `count_on`.
    taken_us: int
    is_open: bool  # The request named no cost for the limit, so the report may.
    may_clear: bool


def split_token(token: bytes) -> tuple[bytes, bytes]:
    """Return the lease and the ticket in a `Verdict.token`. Either may be empty."""
    lease, _, ticket = token.partition(b".")
    return lease, ticket


def ticket_token(ticket: bytes) -> bytes:
    """Return the token that reports a response, and leaves the request's slots taken."""
    return b"." + ticket


def may_clear(limit: Limit, met: Sequence[Limit]) -> bool:
    """Return whether a request that met these limits named only one caller of this one.

    With `user=me&user=kim`, a success does not say whose password was right.
    """
    return bool(limit.reset_on) and sum(each.label == limit.label for each in met) == 1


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
    for reference, subject, cost, taken_us, *flags in _ITEM.iter_unpack(packed):
        if limit := find(reference):
            yield Item(limit, subject, min(cost, MAX_COST), min(taken_us, 2**52), *flags)


def by_response(
    limit: Limit, cost: int, is_open: bool, may_clear: bool, status: int, costs: Costs
) -> tuple[int, int] | None:
    """Return the cost and the action of what a response does to a limit, if it does anything."""
    if status == ABANDONED:
        # The application may have done the work, so nothing is given back and a success is charged.
        # A limit on failures must name this status, or it would ban users who only cancel requests.
        status = status if status in limit.count_on else 200
    elif status in limit.reset_on:
        return (0, CLEAR) if may_clear else None
    elif status in limit.refund_on:
        return (cost, UNDO) if cost else None
    if limit.count_on and status not in limit.count_on:
        return None
    late = limit.price(0, costs) if is_open else cost if limit.count_on else 0
    return (late, FORCE) if late else None
