"""The default text formats of Envoy and Istio."""

import re
from typing import Final

from ratekeeper_server.replay.entry import (
    FORWARDED,
    NO_REQUEST,
    STATUS,
    Entry,
    client_hops,
    present,
)
from ratekeeper_server.replay.times import Unreadable, time_us

_LINE: Final = re.compile(
    rb'\[([^\]]++)\] "(\S++) (\S++) [^"]*+" (\d++) \S++'
    rb'((?: [^\s"]++ [^\s"]++)?(?: "[^"]*+"){1,2})?'  # Istio adds details, which vary by version.
    rb' \d++ \d++ (\d{1,10}|-) \S++ "([^"]*+)"'
    rb' "(.*?)"'  # Envoy does not escape a quote in the user agent.
    rb' "([^"]*+)" "([^"]*+)" "[^"]*+"(.*)'
)
# Istio goes on with the cluster, two local addresses and the downstream address.
_DOWNSTREAM: Final = re.compile(rb" \S++ \S++ \S+:\d++ (\S+:\d++)(?!\S)")
_NAMES: Final = FORWARDED, b"header:user-agent", b"header:x-request-id", b"host"


def read_envoy(line: bytes) -> Entry | None:
    found = _LINE.match(line)
    if not found:
        return None
    time, method, path, status, details, duration_ms, *values, rest = found.groups()
    if method == b"-":
        raise Unreadable(NO_REQUEST)
    if b'"' in rest:
        # Further quotes leave it open where the user agent ends, and so which field is which.
        values, rest = values[:1], rest.rpartition(b'"')[2]
    fields = present(_NAMES, values)
    fields[b"method"], fields[b"path"], fields[STATUS] = method, path, status
    client = fields.get(FORWARDED, b"")
    if details and (downstream := _DOWNSTREAM.match(rest)):
        client = client_hops(client, downstream[1])
    if client:
        fields[b"client_ip"] = client
    duration_us = None if duration_ms == b"-" else int(duration_ms) * 1000
    return time_us(time.decode("latin-1")), duration_us, fields
