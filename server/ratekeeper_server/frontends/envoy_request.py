"""Decodes the descriptors of Envoy's RateLimitRequest."""

from typing import Final, NamedTuple

from ratekeeper.v1.envoy_pb2 import RateLimitDescriptor
from ratekeeper_server.charges import FORCE, REFUND, TAKE
from ratekeeper_server.frontends.envoy_reply import UNIT_LENGTHS_US
from ratekeeper_server.model import MAX_COST, UNITS_US
from ratekeeper_server.rules.matching.matcher import Descriptor, Terms

# Envoy's calls at the end of a stream are marked by entries with these keys.
LEASE: Final = b"ratekeeper.lease"
_SETTLE: Final = b"ratekeeper.settle"
_STATUS: Final = b"ratekeeper.status"
_COST: Final = b"ratekeeper.cost"
_LONGEST_US: Final = 100 * UNITS_US["year"]
_FIELD_1, _FIELD_2 = 0x0A, 0x12  # These start a message's or a text's first and second field.


class NoUnit(Exception):
    """A descriptor brings a limit of its own without a unit."""


def decode(encoded: bytes) -> Descriptor:
    """Raises DecodeError or NoUnit."""
    # Most descriptors are one short entry, and slicing that takes a quarter of the parser's time.
    size = len(encoded)
    if 6 < size < 130 and encoded[0] == encoded[2] == _FIELD_1 and encoded[1] == size - 2:
        start = encoded[3] + 6
        if start <= size and encoded[start - 2] == _FIELD_2 and encoded[start - 1] == size - start:
            key = encoded[4 : start - 2]
            if key != _SETTLE:
                return ((key, encoded[start:]),), None
    return decode_any(encoded)


def decode_any(encoded: bytes) -> Descriptor:
    descriptor = RateLimitDescriptor.FromString(encoded)
    entries = [(entry.key, entry.value) for entry in descriptor.entries[:]]
    action, cost, rate = TAKE, None, None
    if _SETTLE in encoded and any(key == _SETTLE for key, _ in entries):
        action, entries = FORCE, [(key, value) for key, value in entries if key != _SETTLE]
    if descriptor.is_negative_hits:
        action = REFUND
    if descriptor.HasField("hits_addend"):
        cost = min(descriptor.hits_addend.value, MAX_COST)
    if descriptor.HasField("limit"):
        rate = _rate(descriptor.limit)
    has_terms = action != TAKE or cost is not None or rate
    return tuple(entries), Terms(action, cost, rate) if has_terms else None


def _rate(limit: RateLimitDescriptor.RateLimitOverride) -> tuple[int, int]:
    unit_us = UNIT_LENGTHS_US.get(limit.unit)
    if not unit_us:
        raise NoUnit
    return limit.requests_per_unit, min(unit_us * (limit.unit_multiplier.value or 1), _LONGEST_US)


class Ending(NamedTuple):
    """What a call says of a stream that has ended."""

    tokens: list[bytes]
    status: bytes
    cost_header: bytes


def take_ending(descriptors: list[bytes]) -> tuple[Ending, int]:
    """Read and empty the descriptors that bring tokens back, and count them. Raises DecodeError."""
    tokens: list[bytes] = []
    values: dict[bytes, bytes] = {}
    count = 0
    for position, encoded in enumerate(descriptors):
        entries = RateLimitDescriptor.FromString(encoded).entries[:]
        if own := [entry.value for entry in entries if entry.key == LEASE]:
            tokens += own
            values |= {entry.key: entry.value for entry in entries}
            descriptors[position] = b""
            count += 1
    return Ending(tokens, values.get(_STATUS, b""), values.get(_COST, b"")), count
