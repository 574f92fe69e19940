"""CloudFront's standard log, whose columns are named by a `#Fields:` line."""

import re
from collections.abc import Mapping
from typing import Final
from urllib.parse import unquote_to_bytes

from ratekeeper_server.replay.entry import FORWARDED, STATUS, Entry, client_hops, present
from ratekeeper_server.replay.times import Unreadable, cached_time_us

PATH_COLUMN: Final = b"cs-uri-stem"

_NAMES: Final = {
    b"c-ip": b"client_ip",
    b"cs-method": b"method",
    PATH_COLUMN: b"path",
    b"sc-status": STATUS,
    b"x-host-header": b"host",  # `cs(Host)` is the distribution's own name.
    b"cs(referer)": b"header:referer",
    b"cs(user-agent)": b"header:user-agent",
    b"cs(cookie)": b"header:cookie",
    b"x-forwarded-for": FORWARDED,
}
# Rows that have lost their header are read only if they have all 33 of the standard columns.
_STANDARD_COUNT: Final = 33
_STANDARD: Final = (
    b"date time - - c-ip cs-method - cs-uri-stem sc-status cs(referer) cs(user-agent) cs-uri-query"
    b" cs(cookie) - - x-host-header - - - x-forwarded-for"
).split()
_ROW: Final = re.compile(rb"\d{4}-\d\d-\d\d\t\d\d:\d\d:\d\d\t")


class CloudFront:
    """Reads rows by the latest header, since each distribution may choose its columns."""

    def __init__(self) -> None:
        self._columns: list[bytes] = []

    def takes_header(self, line: bytes) -> bool:
        """Say whether a line belongs to the header, and remember the columns that it names."""
        if line.startswith(b"#Fields:"):
            self._columns = line.lower().split()[1:]
        return line.startswith((b"#Fields:", b"#Version:"))

    def read(self, line: bytes) -> Entry | None:
        values = line.split(b"\t")
        if len(values) == len(self._columns) > 1:
            return read_record(present(self._columns, values))
        if not _ROW.match(line):
            return None
        if self._columns or len(values) != _STANDARD_COUNT:
            raise Unreadable("no #Fields line above it names as many columns as it has")
        return read_record(present(_STANDARD, values))


def read_record(record: Mapping[bytes, bytes]) -> Entry:
    """Read a request's values, which are keyed by their columns' names in lower case."""
    if b"date" not in record or b"time" not in record:
        raise Unreadable("it lacks CloudFront's `date` or `time`")
    fields = {name: unquote_to_bytes(record[key]) for key, name in _NAMES.items() if key in record}
    if b"path" in fields and (query := record.get(b"cs-uri-query")):
        fields[b"path"] += b"?" + unquote_to_bytes(query)
    if FORWARDED in fields:
        fields[b"client_ip"] = client_hops(fields[FORWARDED], fields.get(b"client_ip", b""))
    return cached_time_us(record[b"date"] + b"T" + record[b"time"]), None, fields
