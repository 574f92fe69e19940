"""Lease ids. An id names its own keys, so any instance can release it with nothing else."""

import base64
import os
import struct
from math import ceil
from typing import Final

from ratekeeper_server.model import MAX_CHARGES, Algorithm, Charge, Limit
from ratekeeper_server.store.keys import DIGEST_SIZE

# A hold is one limit's part in a lease: the key's digest, then the note for semaphore.lua.
_HOLD: Final = struct.Struct(f"{DIGEST_SIZE}s6s6s11s?")  # the last: whether it is in shadow
_SEMAPHORES: Final = [
    Limit(counter=b"", algorithm=Algorithm.semaphore, size=0, shadow=each) for each in (False, True)
]


def new_hold(digest: bytes, slots: int, lease_us: int, shadow: bool) -> bytes:
    lease_ms = (lease_us // 1000).to_bytes(6, "little")
    return _HOLD.pack(digest, lease_ms, slots.to_bytes(6, "little"), os.urandom(11), shadow)


def lease_id(holds: list[bytes]) -> str:
    return base64.urlsafe_b64encode(b"".join(holds)).decode().rstrip("=")


def lease_ms(holds: list[bytes]) -> int:
    """How long the shortest of these holds lasts."""
    return min(int.from_bytes(_HOLD.unpack(hold)[1], "little") for hold in holds)


def read_lease_id(lease: bytes) -> list[bytes]:
    """The holds of a lease; none if this is not a lease id."""
    try:
        packed = base64.urlsafe_b64decode(lease + b"==")
    except ValueError:
        return []
    if len(packed) % _HOLD.size or len(packed) > MAX_CHARGES * _HOLD.size:
        return []
    return [packed[at : at + _HOLD.size] for at in range(0, len(packed), _HOLD.size)]


def whole_holds(cut_lease: bytes) -> bytes:
    """The id of the holds that are complete in a lease id whose end has been cut off."""
    count = len(cut_lease) * 6 // (8 * _HOLD.size)  # A character of base64 has six bits.
    return cut_lease[: ceil(count * 8 * _HOLD.size / 6)]


def hold_charges(holds: list[bytes], action: int) -> list[Charge]:
    """Charges that release or renew these holds."""
    return [(_SEMAPHORES[hold[-1] & 1], hold, 0, action) for hold in holds]
