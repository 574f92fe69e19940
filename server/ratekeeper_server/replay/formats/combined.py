"""The common and combined formats of nginx and Apache."""

import re
from functools import lru_cache
from typing import Final

from ratekeeper_server.replay.entry import (
    FORWARDED,
    QUOTED,
    STATUS,
    Entry,
    add_request,
    client_hops,
    present,
    unescaped,
)
from ratekeeper_server.replay.times import cached_time_us
from ratekeeper_server.rules.values.addresses import UNKNOWN, address

_IPV4: Final = rb"\d{1,3}+\.\d{1,3}+\.\d{1,3}+\.\d{1,3}+"
_LINE: Final = re.compile(
    # The usual start is read at once. Any other is left for `_read_start` to judge.
    rb"(?>(?:(%b) - (\S++) |(.+?\s))\[([^\]\[]++)\]\s++%b)\s++(?:(\d{3})|-)\s++[\d-]++"
    rb"(?:\s++%b\s++%b"
    # nginx's `main` adds X-Forwarded-For, of which only the end is sure to be an address.
    rb'(?:\s++"((?:[^",]*+, *+)*+(?:%b(?::\d++)?|\[?(?:[\dA-Fa-f]*+:){2}[\dA-Fa-f.:\]]*+))")?)?'
    % (_IPV4, QUOTED, QUOTED, QUOTED, _IPV4)
)
_START: Final = re.compile(
    rb"(?:(?P<host>[\w.-]++(?=:)|[\w-]++(?:\.[\w-]++)++(?<!\d))(?::\d++)?\s++(?!-\s))?"
    rb'(?:"(?P<forwarded>[^"]*+)"\s++(?!-\s))?'
    rb'"?(?P<client>(?:[^\s,"]*+,\s*+)*+[^\s,"]++)"?\s++(?P<ident>-|[A-Za-z][\w-]*+)\s++(?P<user>.*)'
)
# A server may log the client's name, a Unix socket, or a dash in the place of an address.
_NAME: Final = re.compile(rb"[\w.-]++|unix:")
_NAMES: Final = b"host", b"client_ip", b"user", b"header:referer", b"header:user-agent", STATUS


def read_combined(line: bytes) -> Entry | None:
    found = _LINE.match(line)
    if not found:
        return None
    groups = found.groups()
    if b"\\" in line:
        groups = tuple(each and unescaped(each) for each in groups)
    client, user, start, time, request, status, referer, agent, forwarded = groups
    host = None
    if start:
        if not (parts := _read_start(start)):
            return None
        host, client, user = parts
    fields = present(_NAMES, (host, client, user, referer, agent, status))
    if forwarded:
        fields[b"client_ip"] = client_hops(forwarded, fields.get(b"client_ip", b""))
        fields[FORWARDED] = forwarded
    add_request(fields, request)
    return cached_time_us(time), None, fields


@lru_cache(maxsize=256)
def _read_start(start: bytes) -> tuple[bytes | None, bytes, bytes] | None:
    """Return the host, the client and the user, unless the words could mean something else."""
    found = _START.match(start)
    if not found:
        return None
    client, user = found["client"], found["user"].rstrip()
    is_address = address(client.rpartition(b",")[2].strip()) != UNKNOWN
    if not is_address and not _NAME.fullmatch(client):
        return None
    # A user's name may have spaces, but so has the rest of a line that began with unknown words.
    words = user.split()
    if len(words) > 1 and (not is_address or found["ident"] != b"-" or b"-" in words):
        return None
    if not is_address and address(user) != UNKNOWN:
        return None
    if found["forwarded"] not in (None, b"-"):
        client = client_hops(found["forwarded"], client)
    return found["host"], client, user
