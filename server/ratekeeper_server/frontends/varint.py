"""Protobuf's encoding of unsigned numbers."""

from typing import Final

_LOW: Final = [bytes([n & 127 | 128, n >> 7 | 128]) for n in range(1 << 14)]
_SMALL: Final = [bytes([n] if n < 128 else [n & 127 | 128, n >> 7]) for n in range(1 << 14)]


def varint(number: int) -> bytes:
    return _SMALL[number] if number < 16384 else _LOW[number & 16383] + varint(number >> 14)
