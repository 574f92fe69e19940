"""Lines of JSON, with the field names that nginx, Envoy, Caddy and Traefik setups mostly use."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache
from typing import Any, Final, NamedTuple

from ratekeeper_server.replay.entry import (
    NO_REQUEST,
    Entry,
    Fields,
    add_request,
    client_hops,
    present,
)
from ratekeeper_server.replay.formats.cloudfront import PATH_COLUMN, read_record
from ratekeeper_server.replay.times import Unreadable, time_us
from ratekeeper_server.replay.wrappers import Piece, is_json_wrapper, json_piece

# The first that a line has wins. Nested fields are joined by dots.
_USUAL: Final = {
    "time": "start_time startutc msec time timestamp @timestamp ts time_iso8601 time_local"
    " datetime date",
    "client_ip": "client_ip remote_addr remote_address remote_ip clientip clienthost ip client"
    " request.client_ip request.remote_ip client.ip downstream_remote_address x_forwarded_for"
    " x-forwarded-for http_x_forwarded_for",
    "method": "method request_method requestmethod request.method http.request.method :method",
    "path": "request_uri path uri url requestpath request.uri request.path url.original url.path"
    " x-envoy-origin-path x-envoy-original-path :path",
    "host": "host http_host authority :authority requesthost request.host server_name",
    "status": "status response_code status_code downstreamstatus http.response.status_code",
    "user": "user remote_user clientusername",
    "header:user-agent": "user_agent useragent",
    "header:referer": "referer referrer",
    "header:x-forwarded-for": "x_forwarded_for",
}
_HEADER: Final = re.compile(r"(?:header:|http_|request_|(?:request\.)?headers\.)(.+)")
_FORWARDED: Final = "header:x-forwarded-for"
_MESSAGES: Final = {"msg", "message", "log"}
_NOTHING: Final = None, "", "-"
_decode: Final = json.JSONDecoder(strict=False, parse_float=str, parse_int=str).decode


class _Plan(NamedTuple):
    """Where things are, in lines with the same keys."""

    time: str | None
    duration: str | None
    fields: list[tuple[bytes, str]]
    forwarded: str | None
    is_request: bool
    request_keys: list[str]  # A line in which all of these are empty records only a connection.
    is_wrapper: bool
    is_cloudfront: bool


class JsonLines:
    """Reads a log that has one JSON object on each line."""

    def __init__(self, wanted: Collection[bytes], time_field: str | None) -> None:
        self._wanted = [name.decode(errors="replace") for name in wanted]
        self._time_field = time_field
        self._plan = lru_cache(maxsize=256)(self._make_plan)

    def read(self, line: bytes) -> Entry | Piece:
        """Return a line's request, or the line that it wraps. Raises Unreadable."""
        try:
            found = _decode(line.decode(errors="surrogateescape"))
            if line.find(b"{", 1) > 0:
                found = _flat(found, "")
        except ValueError, RecursionError:
            raise Unreadable("not one whole JSON object") from None
        plan = self._plan(tuple(found))
        if plan.is_wrapper:
            return json_piece(found)
        if plan.is_cloudfront:
            columns = (_bytes(key.lower()) for key in found)
            return read_record(present(columns, map(_bytes, found.values())))
        if plan.time is None:
            raise Unreadable("no field is known as its time; name it with --map time=FIELD")
        if not plan.is_request:
            raise Unreadable("a message, not a request")
        for key in plan.request_keys:
            if found[key] not in _NOTHING:
                break
        else:
            if plan.request_keys:
                raise Unreadable(NO_REQUEST)
        fields = {name: value for name, key in plan.fields if (value := _bytes(found[key]))}
        if isinstance(request := found.get("request"), str):
            fields = _request_fields(_bytes(request)) | fields
        if plan.forwarded and (hops := _bytes(found[plan.forwarded])):
            fields[b"client_ip"] = client_hops(hops, fields.get(b"client_ip", b""))
        duration_ms = str(found.get(plan.duration)).removesuffix(".0")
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
        path = find("path") or known.get("request")
        # Loggers add the machine's name to every message, so a host alone makes no request.
        has_request = bool(path) or any(name != b"host" for name, _ in fields)
        method = find("method") or known.get("request")
        return _Plan(
            time,
            # Only Envoy's log has this duration, which is in milliseconds.
            known.get("duration") if time == "start_time" else None,
            fields,
            None if forwarded == find("client_ip") else forwarded,
            has_request or _MESSAGES.isdisjoint(known),
            [method, path] if method and path else [],
            not path and is_json_wrapper(keys),
            PATH_COLUMN.decode() in known and not self._time_field,
        )


def _request_fields(request: bytes) -> Fields:
    """Read a field named `request`, which is nginx's whole request line or else only a path."""
    if request.startswith(b"/"):
        return {b"path": request}
    fields: Fields = {}
    with suppress(Unreadable):
        add_request(fields, request)
    return fields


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
        except UnicodeEncodeError:  # An escape has given half of a surrogate pair.
            return value.encode(errors="surrogatepass")
    if isinstance(value, list):
        return b",".join(_bytes(each) for each in value if isinstance(each, str))
    return b"" if value is None else json.dumps(value).encode()
