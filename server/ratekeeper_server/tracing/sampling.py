"""Decides which checks are traced, from the bytes of their `traceparent`.

The SDK's samplers decide alike, but only on objects that cost more to build than a decision does.
"""

import re
from random import random
from typing import Final

# This matches a well-formed header.
# W3C Trace Context forbids the version ff and ids of zeros, and lets later versions add fields.
read_parent: Final = re.compile(
    rb"(?!ff|00.{54})[0-9a-f]{2}-(?!0{32})(?P<trace>[0-9a-f]{32})-(?!0{16})(?P<span>[0-9a-f]{16})"
    rb"-[0-9a-f](?:(?P<sampled>[13579bdf])|[02468ace])(?:-.*)?"
).fullmatch
_UNSAMPLED: Final = b"-00", b"-02"  # The flag 2 only says that the trace's id is random.
_LOW_HALF: Final = slice(19, 35)  # The SDK's ratio goes by these 64 bits of the trace's id.


class Sampler:
    """Samples a ratio of traces, or follows the caller's choice where there is one."""

    __slots__ = ("_bound", "_follows_parent", "_ratio")

    def __init__(self, ratio: float, follows_parent: bool) -> None:
        self._ratio, self._follows_parent = ratio, follows_parent
        # Hexadecimal digits sort as their numbers do, so an id is compared without being parsed.
        self._bound = b"%016x" % round(ratio * 2**64) if ratio < 1 else b"\xff"

    def takes(self, traceparent: bytes) -> bool:
        """Return whether to trace a check. Most are turned down before the header is parsed."""
        if traceparent:
            if self._follows_parent:
                if traceparent.endswith(_UNSAMPLED):
                    return False
            elif traceparent[_LOW_HALF] >= self._bound:
                return False
            if parent := read_parent(traceparent):
                return not self._follows_parent or bool(parent["sampled"])
        return random() < self._ratio
