"""Reads the headers of an end user's request, as nginx, HAProxy, Traefik and Caddy pass them on."""

from collections.abc import Iterable, Mapping
from typing import Final

from ratekeeper_server.memo import NAMES, Memo
from ratekeeper_server.rules.values.attributes import Pair

_FORWARDED_FOR: Final = b"header:x-forwarded-for"


class AttributeNames(Memo[bytes, bytes]):
    """Gives the name of the attribute that a header becomes."""

    __slots__ = ("_special",)

    def __init__(self, special: Mapping[bytes, bytes]) -> None:
        super().__init__(NAMES)
        self._special = special

    def __missing__(self, header: bytes) -> bytes:
        name = self._special.get(header.lower()) or b"header:" + header.lower()
        return self.keep(header, name, 200 + 2 * len(header))


def read_headers(headers: Iterable[Pair], names: AttributeNames) -> tuple[list[Pair], list[bytes]]:
    """Return the attributes but for client_ip, and the values of X-Forwarded-For."""
    pairs = [(names[header], value) for header, value in headers]
    return pairs, [value for name, value in pairs if name == _FORWARDED_FOR]
