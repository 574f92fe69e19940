"""Protobuf's encoding, for messages that are joined from encoded parts."""

from typing import Final

_BYTES: Final = [bytes([number]) for number in range(256)]


def varint(number: int) -> bytes:
    if number < 128:
        return _BYTES[number]
    if number < 16_384:
        return _BYTES[number & 127 | 128] + _BYTES[number >> 7]
    return _BYTES[number & 127 | 128] + _BYTES[number >> 7 & 127 | 128] + varint(number >> 14)


def field(number: int, content: bytes) -> bytes:
    """Encode a field that holds text or a message. Its number must be from 1 to 15."""
    length = len(content)
    return _BYTES[number << 3 | 2] + (_BYTES[length] if length < 128 else varint(length)) + content
