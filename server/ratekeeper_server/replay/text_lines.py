"""Lines in the common and combined formats of nginx and Apache, and in Envoy's default."""

import re
from functools import lru_cache
from typing import Final, TypeAlias

from ratekeeper_server.replay.times import Unreadable, time_us

Fields: TypeAlias = dict[bytes, bytes]
"""What a line says, by the names that rules use."""
Entry: TypeAlias = tuple[int, int | None, Fields]
"""A request's time, how many microseconds it lasted if the log says, and its fields."""

STATUS: Final = b"status"

_QUOTED: Final = rb'"([^"\\]*+(?:\\.[^"\\]*+)*+)"'
_COMBINED: Final = re.compile(
    rb"(?:([\w.-]++):\d++ (?=\S++ - \S++ \[))?"  # Apache's vhost_combined starts with the host
    rb"(\S++)\s++\S++\s++([^\[]*+)\[([^\]]++)\]\s++%b\s++(\d{3})\s++[\d-]++"
    rb"(?:\s++%b\s++%b"
    rb'(?:\s++"([\dA-Fa-f]*+[.:][\dA-Fa-f.:, ]++)")?)?'  # nginx's `main` adds X-Forwarded-For
    % (_QUOTED, _QUOTED, _QUOTED)
)
_ENVOY: Final = re.compile(
    rb'\[([^\]]++)\] "(\S++) (\S++) [^"]*+" (\d++) \S++'
    rb'(?: \S++ \S++ "[^"]*+")?'  # Istio's details
    rb' \d++ \d++ (\d{1,10}|-) \S++ "([^"]*+)"'
    rb' "(.*?)"'  # Envoy does not escape a quote in the user agent
    rb' "([^"]*+)" "([^"]*+)" "[^"]*+"'
)
_COMBINED_NAMES: Final = b"host", b"client_ip", b"user", b"header:referer", b"header:user-agent"
_ENVOY_NAMES: Final = b"client_ip", b"header:user-agent", b"header:x-request-id", b"host"
_ESCAPE: Final = re.compile(rb'\\(?:x([\dA-Fa-f]{2})|(["\\]))')
_UNKNOWN: Final = "not in the combined, common or Envoy format, nor one JSON object a line"
_NO_REQUEST: Final = "it has no method and path"

_cached_time_us: Final = lru_cache(maxsize=1024)(time_us)  # many lines share a second


def read_combined(line: bytes) -> Entry:
    found = _COMBINED.match(line)
    if not found:
        raise Unreadable(_UNKNOWN)
    groups = found.groups()
    if b"\\" in line:
        groups = tuple(each and _ESCAPE.sub(_unescaped, each) for each in groups)
    host, client, user, time, request, status, referer, agent, forwarded = groups
    method, _, rest = request.partition(b" ")
    if not rest or not method.replace(b"-", b"").isalpha():
        raise Unreadable(_NO_REQUEST)
    if forwarded:
        client = forwarded + b"," + client
    values = host, client, user.rstrip(), referer, agent
    fields = {
        name: value
        for name, value in zip(_COMBINED_NAMES, values, strict=False)
        if value and value != b"-"
    }
    fields[b"method"], fields[b"path"] = method, rest.rpartition(b" HTTP/")[0] or rest
    fields[STATUS] = status
    if forwarded:
        fields[b"header:x-forwarded-for"] = forwarded
    return _cached_time_us(time.decode("latin-1")), None, fields


def _unescaped(escape: re.Match[bytes]) -> bytes:
    return escape[2] or bytes([int(escape[1], 16)])


def read_envoy(line: bytes) -> Entry:
    found = _ENVOY.match(line)
    if not found:
        raise Unreadable(_UNKNOWN)
    time, method, path, status, duration_ms, *values = found.groups()
    if method == b"-":
        raise Unreadable(_NO_REQUEST)
    fields = {
        name: value for name, value in zip(_ENVOY_NAMES, values, strict=False) if value != b"-"
    }
    fields[b"method"], fields[b"path"], fields[STATUS] = method, path, status
    if b"client_ip" in fields:
        fields[b"header:x-forwarded-for"] = fields[b"client_ip"]
    duration_us = None if duration_ms == b"-" else int(duration_ms) * 1000
    return time_us(time.decode("latin-1")), duration_us, fields
