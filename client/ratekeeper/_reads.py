"""Sends only the attributes that a domain's rules read.

Each such check says which versions of that list it covers. If the rules have come to read others,
the service counts nothing and answers with the new list, and the check is made again. So a reload
never meets a request that lacks what it needs.
"""

from collections.abc import Callable
from typing import Final, NamedTuple

from ratekeeper._types import Attributes
from ratekeeper.v1 import limiter_pb2 as pb

type Names = frozenset[str] | None
"""The rules read the attributes of these names. If it is None, they may read any."""


class Filtered(NamedTuple):
    """Attributes that are made for the rules in force, from the names that those read."""

    make: Callable[[Names], Attributes]


class Reads:
    """What the client has heard that the rules read, in one or more versions."""

    __slots__ = ("encoded", "names", "versions")

    def __init__(self, versions: tuple[int, ...], names: Names) -> None:
        self.versions, self.names = versions, names
        self.encoded = pb.CheckRequest(covers=versions).SerializeToString()

    def union(self, other: Reads) -> Reads:
        """Cover both, since a check's next try may reach an instance with either."""
        names = None if self.names is None or other.names is None else self.names | other.names
        return Reads(self.versions + other.versions, names)


NOT_HEARD: Final = Reads((0,), frozenset())
EVERYTHING: Final = Reads((0,), None)
