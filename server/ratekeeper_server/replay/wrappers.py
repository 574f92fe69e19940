"""What container runtimes and system logs put around a server's own line."""

import re
from collections.abc import Collection, Mapping
from typing import Any, Final, NamedTuple

from ratekeeper_server.replay.times import Unreadable

_ISO_TIME: Final = rb"\d{4}-\d\d-\d\dT[\d:.,]++(?:Z|[+-][\d:]++)?"
_COLOUR: Final = rb"(?:\x1b\[[\d;]*+m)*+"
_SYSLOG_TIMES: Final = (
    rb"[A-Z][a-z]{2} [ \d]?\d \d\d:\d\d:[\d.]++",
    _ISO_TIME,
    # These are journalctl's short-full, short-unix and short-monotonic.
    rb"[A-Z][a-z]{2} \d{4}-\d\d-\d\d [\d:]++ \S++",
    rb"\d{10}\.\d{6}",
    rb"\[ *+\d++\.\d{6}\]",
)
_PREFIXES: Final = (
    # A pod's file has a stream and a tag, which is P if the line goes on in the next.
    _ISO_TIME + rb" (?P<stream>stdout|stderr) (?P<tag>[PF])(?::\S*+)?(?: |$)",
    # Compose and Swarm name the container, and so does `kubectl logs --prefix`.
    _COLOUR + rb"[\w.@-]++ ++\|" + _COLOUR + rb"(?: |$)" + _COLOUR,
    rb"\[pod/[^\s\]]++\](?: |$)",
    # Syslog has the form of RFC 5424, or the older one, which journalctl also prints.
    rb"(?:<\d++>)?1 (?:%b|-)(?: \S++){4} (?:-|(?:\[(?:[^\]\\]|\\.)*+\])++) (?:\xef\xbb\xbf)?"
    % _ISO_TIME,
    rb"(?:<\d++>)?(?:%b) (?:\S++ )?[^\s:\[]++(?:\[\d++\])?:(?: |$)" % b"|".join(_SYSLOG_TIMES),
    # `--timestamps` adds only a time, and HAProxy's `short` only a priority.
    _ISO_TIME + rb"(?: |$)",
    rb"<\d{1,3}>",
)
# Most lines start with an IPv4 address or with Envoy's time, and are spared the search.
PREFIX: Final = re.compile(rb"(?!\d{1,3}+\.\d++\.|\[\d{4}-)(?:%b)" % b"|".join(_PREFIXES))

_DOCKER_PIECE: Final = 16 << 10  # Docker cuts a longer line into pieces of this size.


class Piece(NamedTuple):
    """A line that was inside a wrapper, or a part of one."""

    stream: str  # The pieces of one line share it, and those of other streams may come between.
    text: bytes
    is_last: bool


def is_json_wrapper(keys: Collection[str]) -> bool:
    """Say whether these are the keys of Docker's json-file, or of `journalctl -o json`."""
    return ("log" in keys and "stream" in keys) or "__REALTIME_TIMESTAMP" in keys


def json_piece(record: Mapping[str, Any]) -> Piece:
    """Take the line out of a record whose keys pass `is_json_wrapper`. Raises Unreadable."""
    if "log" in record:
        text = _message(record["log"])
        is_last = text.endswith(b"\n") or len(text) < _DOCKER_PIECE
        return Piece(str(record.get("stream")), text, is_last)
    stream = f"{record.get('CONTAINER_ID')} {record.get('PRIORITY')}"
    is_last = record.get("CONTAINER_PARTIAL_MESSAGE") != "true"
    return Piece(stream, _message(record.get("MESSAGE")), is_last)


def _message(value: Any) -> bytes:
    try:
        if isinstance(value, str):
            return value.encode(errors="surrogateescape")
        return bytes(map(int, value))  # journalctl lists the bytes of what is not plain text.
    except TypeError, ValueError:
        raise Unreadable("its message is not text; give journalctl --all") from None
