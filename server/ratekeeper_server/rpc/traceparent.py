"""Finds the header in which a caller names its span."""

from collections.abc import Iterable
from typing import Final

TRACEPARENT: Final = b"traceparent"


def find_traceparent(headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    """Return the header's value, which is empty if there is none."""
    for name, value in headers:
        if name.lower() == TRACEPARENT:
            return value.strip()
    return b""
