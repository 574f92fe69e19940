"""Lease ids. An id names its own keys, so any instance can release it with nothing else."""

import base64
import os
import struct
from math import ceil
from typing import Final

from ratekeeper_server.charges import Charges, by_column
from ratekeeper_server.model import MAX_CHARGES, Algorithm, Limit
from ratekeeper_server.store.keys import DIGEST_SIZE

# A claim is one limit's part in a lease: the key's digest, then the note for semaphore.lua.
_CLAIM: Final = struct.Struct(f"{DIGEST_SIZE}s6s6s11sB")
_IN_SHADOW, _ON_STANDBY = 1, 2  # A claim's last byte has these flags.
_SEMAPHORES: Final = [
    Limit(counter=b"", algorithm=Algorithm.semaphore, size=0, shadow=each) for each in (False, True)
]


def new_claim(digest: bytes, slots: int, lease_us: int, limit: Limit) -> bytes:
    lease_ms = (lease_us // 1000).to_bytes(6, "little")
    flags = limit.shadow * _IN_SHADOW | limit.on_standby * _ON_STANDBY
    return _CLAIM.pack(digest, lease_ms, slots.to_bytes(6, "little"), os.urandom(11), flags)


def is_on_standby(claim: bytes) -> bool:
    return bool(claim[-1] & _ON_STANDBY)


def lease_id(claims: list[bytes]) -> str:
    return base64.urlsafe_b64encode(b"".join(claims)).decode().rstrip("=")


def lease_ms(claims: list[bytes]) -> int:
    """Return how long the shortest of these claims lasts."""
    return min(int.from_bytes(_CLAIM.unpack(claim)[1], "little") for claim in claims)


def read_lease_id(lease: bytes) -> list[bytes]:
    """Return the claims of a lease, or none if this is not a lease id."""
    try:
        packed = base64.urlsafe_b64decode(lease + b"==")
    except ValueError:
        return []
    if len(packed) % _CLAIM.size or len(packed) > MAX_CHARGES * _CLAIM.size:
        return []
    return [packed[at : at + _CLAIM.size] for at in range(0, len(packed), _CLAIM.size)]


def complete_part(cut_lease: bytes) -> bytes:
    """Return the id of the claims that are complete in a lease id whose end was cut off."""
    count = len(cut_lease) * 6 // (8 * _CLAIM.size)  # A character of base64 has six bits.
    return cut_lease[: ceil(count * 8 * _CLAIM.size / 6)]


def claim_charges(claims: list[bytes], action: int) -> Charges:
    """Charges that release or renew these claims."""
    return by_column((_SEMAPHORES[claim[-1] & _IN_SHADOW], claim, 0, action) for claim in claims)
