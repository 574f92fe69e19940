"""The places in which Envoy can find a descriptor entry's value."""

import re
from enum import Enum, auto
from typing import Final, NamedTuple

from ratekeeper_server.text import quoted


class Kind(Enum):
    ENVOY = auto()  # Envoy has an action of the entry's own name, such as remote_address.
    HEADER = auto()
    METADATA = auto()  # The text is a filter's name and the keys below it, between slashes.
    VALUE = auto()


class Source(NamedTuple):
    """Where one value comes from."""

    kind: Kind
    text: str = ""


class Entry(NamedTuple):
    """One key of a descriptor, and where its value comes from."""

    key: str
    source: Source


_PSEUDO_HEADERS: Final = {
    "method": ":method",
    "host": ":authority",
    "path": ":path",
    "header:host": ":authority",  # Envoy keeps no header named Host.
}
_HEADER: Final = re.compile(r"header:(:?[\w!#$%&'*+.^`|~-]+)", re.ASCII)


def in_request(attribute: str) -> Source | None:
    """Return the header that has an attribute, if a request can have such a header."""
    if attribute in _PSEUDO_HEADERS:
        return Source(Kind.HEADER, _PSEUDO_HEADERS[attribute])
    found = _HEADER.fullmatch(attribute)
    return Source(Kind.HEADER, found[1]) if found else None


def parse_entry(text: str) -> Entry:
    """Read a user's NAME=SOURCE. Raises ValueError."""
    key, _, place = text.partition("=")
    kind, _, rest = place.partition(":")
    source = in_request(place.lower())
    if kind == "value" and rest:
        source = Source(Kind.VALUE, rest)
    elif kind == "metadata" and re.fullmatch(r"[^/]+(/[^/]+)+", rest):
        source = Source(Kind.METADATA, rest)
    if not (key and source):
        raise ValueError(
            f"{quoted(text)} is not NAME=SOURCE, where SOURCE is header:NAME, "
            "metadata:FILTER/KEY, value:TEXT, method, host or path"
        )
    return Entry(key, source)
