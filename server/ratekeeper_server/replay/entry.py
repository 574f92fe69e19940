"""A request as a log records it, and the parts that several formats write alike."""

import re
from collections.abc import Iterable
from typing import Final

from ratekeeper_server.replay.times import Unreadable
from ratekeeper_server.rules.values.addresses import address

type Fields = dict[bytes, bytes]
"""The fields are what a line says, by the names that rules use."""
type Entry = tuple[int, int | None, Fields]
"""An entry is a request's time, how many microseconds it lasted if the log says, and its fields."""

STATUS: Final = b"status"
FORWARDED: Final = b"header:x-forwarded-for"
# This field marks a line in its writer's local time. No rule can name it, since it has a space.
LOCAL_TIME: Final = b"local time"
NO_REQUEST: Final = "it has no method and path"
QUOTED: Final = rb'"([^"\\]*+(?:\\.[^"\\]*+)*+)"'

_ESCAPE: Final = re.compile(rb'\\(?:x([\dA-Fa-f]{2})|(["\\]))')
_URL: Final = re.compile(rb"[A-Za-z]++://([^/?]*+)/?(.*)", re.DOTALL)


def present(names: Iterable[bytes], values: Iterable[bytes | None]) -> Fields:
    """Pair names with values, but for those that are empty or a dash, which stands for none."""
    # `strict` is left out because passing a keyword to `zip` is slow, and this runs for each line.
    return {name: value for name, value in zip(names, values) if value and value != b"-"}  # noqa: B905


def unescaped(text: bytes) -> bytes:
    """Undo the backslashes with which nginx, Apache and AWS keep a value inside its quotes."""
    return _ESCAPE.sub(lambda found: found[2] or bytes([int(found[1], 16)]), text)


def add_request(fields: Fields, request_line: bytes) -> None:
    """Add the method and the path, and the host if the target is a URL. Raises Unreadable."""
    method, _, rest = request_line.partition(b" ")
    if not rest or not method.replace(b"-", b"").isalpha():
        raise Unreadable(NO_REQUEST)
    target = rest.rpartition(b" HTTP/")[0] or rest
    if target[:1] != b"/" and (url := _URL.match(target)):
        fields.setdefault(b"host", url[1])
        target = b"/" + url[2]
    fields[b"method"], fields[b"path"] = method, target


def client_hops(forwarded: bytes, peer: bytes) -> bytes:
    """Join X-Forwarded-For and the connection's address into the list that `client_ip` takes."""
    if not forwarded or not peer:
        return forwarded or peer
    has_port = peer.count(b":") == 1 or b"]:" in peer
    bare = peer.rpartition(b":")[0] if has_port else peer
    if forwarded.rpartition(b",")[2].strip(b" []") == bare.strip(b"[]"):  # The proxy has added it.
        return forwarded
    if not peer.endswith(b":0"):
        return forwarded + b"," + peer
    # Port 0 shows that Envoy chose the address from the header, and so trusts the hops after it.
    hops, chosen = forwarded.split(b","), address(peer)
    while hops and address(hops[-1]) != chosen:
        hops.pop()
    return b",".join(hops) or peer
