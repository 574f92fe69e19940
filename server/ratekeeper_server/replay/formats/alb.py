"""The access log of an AWS Application Load Balancer."""

import re
from typing import Final

from ratekeeper_server.replay.entry import QUOTED, STATUS, Entry, add_request, present, unescaped
from ratekeeper_server.replay.times import time_us

_LINE: Final = re.compile(
    rb"(?:https?|h2|grpcs|wss?) (\S++) \S++ \[?([\dA-Fa-f.:]+)\]?:\d++ \S++(?: [\d.-]++){3}"
    rb" (\d{3}|-) \S++ \S++ \S++ %b %b"
    rb'(?: \S++ \S++ \S++(?: "[^"]*+"){3} \S++ (\d\S++))?' % (QUOTED, QUOTED)
)
_NAMES: Final = b"client_ip", STATUS, b"header:user-agent"


def read_alb(line: bytes) -> Entry | None:
    found = _LINE.match(line)
    if not found:
        return None
    answered, client, status, request, agent, received = found.groups()
    fields = present(_NAMES, (client, status, unescaped(agent)))
    add_request(fields, unescaped(request))
    end_us = time_us(answered.decode("latin-1"))
    if not received:
        return end_us, None, fields
    # A limit is asked when a request arrives, and a line's first time is that of its response.
    start_us = time_us(received.decode("latin-1"))
    return start_us, max(end_us - start_us, 0), fields
