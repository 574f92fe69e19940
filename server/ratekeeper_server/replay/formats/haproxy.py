"""HAProxy's `option httplog`, and `httpslog`, which only adds to its end."""

import re
from typing import Final

from ratekeeper_server.replay.entry import LOCAL_TIME, STATUS, Entry, add_request, present
from ratekeeper_server.replay.times import time_us

_LINE: Final = re.compile(
    rb"([\dA-Fa-f.:]+|unix):\d++ \[([^\]]++)\] \S++ \S++"
    rb" (?:-?\d++/){4}(?:(\d{1,10})|[+-]\d++)"  # With `logasap`, a plus marks an unfinished time.
    rb" (?:(\d{3})|-1|0) \+?\d++ \S++ \S++ \S{4} [\d/+]++ [\d/]++"
    rb'(?: \{[^}]*+\}){0,2} "([^"]*+)"'  # Captured headers have no names, so they are not read.
)
_ESCAPE: Final = re.compile(rb"#([\dA-F]{2})")


def read_haproxy(line: bytes) -> Entry | None:
    found = _LINE.match(line)
    if not found:
        return None
    client, time, duration_ms, status, request = found.groups()
    fields = present((b"client_ip", STATUS, LOCAL_TIME), (client, status, time))
    add_request(fields, _ESCAPE.sub(lambda escape: bytes([int(escape[1], 16)]), request))
    return time_us(time.decode("latin-1")), int(duration_ms) * 1000 if duration_ms else None, fields
