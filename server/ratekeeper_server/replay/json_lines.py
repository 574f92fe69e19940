"""Lines of JSON, with the field names that nginx, Envoy, Caddy and Traefik setups mostly use."""

import json
import re
from collections.abc import Collection
from functools import lru_cache
from typing import Any, Final, NamedTuple

from ratekeeper_server.replay.text_lines import Entry
from ratekeeper_server.replay.times import Unreadable, time_us

# The first that a line has wins. Nested fields are joined by dots.
_USUAL: Final = {
    "time": "start_time startutc msec time timestamp @timestamp ts time_iso8601 time_local"
    " datetime date",
    "client_ip": "client_ip remote_addr remote_address remote_ip clientip clienthost ip client"
    " request.client_ip request.remote_ip client.ip downstream_remote_address x_forwarded_for"
    " http_x_forwarded_for",
    "method": "method request_method requestmethod request.method http.request.method",
    "path": "request_uri path uri url requestpath request.uri request.path url.original url.path",
    "host": "host http_host authority requesthost request.host server_name",
    "status": "status response_code status_code downstreamstatus http.response.status_code",
    "user": "user remote_user clientusername",
    "header:user-agent": "user_agent useragent",
    "header:referer": "referer referrer",
    "header:x-forwarded-for": "x_forwarded_for",
}
_HEADER: Final = re.compile(r"(?:header:|http_|request_|(?:request\.)?headers\.)(.+)")
_FORWARDED: Final = "header:x-forwarded-for"
_MESSAGES: Final = {"msg", "message", "log"}
_decode: Final = json.JSONDecoder(strict=False, parse_float=str, parse_int=str).decode


class _Plan(NamedTuple):
    """Where things are, in lines with the same keys."""

    time: str | None
    duration: str | None
    fields: list[tuple[bytes, str]]
    forwarded: str | None
    is_request: bool


class JsonLines:
    """Reads a log that has one JSON object on each line."""

    def __init__(self, wanted: Collection[bytes], time_field: str | None) -> None:
        self._wanted = [name.decode(errors="replace") for name in wanted]
        self._time_field = time_field
        self._plan = lru_cache(maxsize=256)(self._make_plan)

    def read(self, line: bytes) -> Entry:
        try:
            found = _decode(line.decode(errors="surrogateescape"))
            if line.find(b"{", 1) > 0:
                found = _flat(found, "")
        except (ValueError, RecursionError):
            raise Unreadable("not one whole JSON object") from None
        plan = self._plan(tuple(found))
        if plan.time is None:
            raise Unreadable("no field is known as its time; name it with --map time=FIELD")
        if not plan.is_request:
            raise Unreadable("a message, not a request")
        fields = {name: value for name, key in plan.fields if (value := _bytes(found[key]))}
        if isinstance(request := found.get("request"), str):  # nginx's whole request line
            method, _, rest = _bytes(request).partition(b" ")
            fields = {b"method": method, b"path": rest.partition(b" ")[0]} | fields
        if plan.forwarded and b"client_ip" in fields and (hops := _bytes(found[plan.forwarded])):
            fields[b"client_ip"] = hops + b"," + fields[b"client_ip"]
        duration_ms = str(found.get(plan.duration))
        is_timed = duration_ms.isdecimal() and len(duration_ms) <= 10
        return time_us(str(found[plan.time])), int(duration_ms) * 1000 if is_timed else None, fields

    def _make_plan(self, keys: tuple[str, ...]) -> _Plan:
        known = {key.lower(): key for key in keys}
        for lower, key in list(known.items()):
            if header := _HEADER.fullmatch(lower):
                known.setdefault("header:" + header[1].replace("_", "-"), key)

        def find(name: str) -> str | None:
            header = name.removeprefix("header:")
            # `path` is often logged without its query, and `time` to the second.
            names = [*_USUAL.get(name, "").split(), name.lower(), header, header.replace("-", "_")]
            return next((known[each] for each in names if each in known), None)

        def exact(name: str) -> str | None:
            return name if name in keys and name not in _USUAL else find(name)

        time = known.get(self._time_field.lower()) if self._time_field else find("time")
        fields = [(name.encode(), field) for name in self._wanted if (field := exact(name))]
        forwarded = find(_FORWARDED)
        return _Plan(
            time,
            known.get("duration") if time == "start_time" else None,  # Envoy's, in milliseconds
            fields,
            None if forwarded == find("client_ip") else forwarded,
            bool(fields or find("path") or "request" in known or _MESSAGES.isdisjoint(known)),
        )


def _flat(nested: dict[str, Any], prefix: str) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        if isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def _bytes(value: object) -> bytes:
    """Empty if the log says that there is none."""
    if isinstance(value, str):
        try:
            return b"" if value == "-" else value.encode(errors="surrogateescape").strip()
        except UnicodeEncodeError:  # half of a surrogate pair, written as an escape
            return value.encode(errors="surrogatepass")
    if isinstance(value, list):
        return b",".join(_bytes(each) for each in value if isinstance(each, str))
    return b"" if value is None else json.dumps(value).encode()
