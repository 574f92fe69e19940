"""ShouldRateLimit as JSON over HTTP."""

import json
from base64 import b64encode
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from math import inf
from typing import Any, Final, NotRequired, TypedDict

from google.protobuf import json_format
from pydantic import ConfigDict, TypeAdapter, ValidationError, with_config

from ratekeeper.v1.envoy_pb2 import RateLimitRequest, RateLimitResponse
from ratekeeper_server.frontends.envoy import EnvoyService
from ratekeeper_server.model import MAX_CHARGES, MAX_ENTRIES
from ratekeeper_server.rpc.grpc_method import Status
from ratekeeper_server.rpc.http import Request
from ratekeeper_server.text import printable

_MAX_OBJECTS: Final = 2 * MAX_ENTRIES + 3 * MAX_CHARGES + 1  # each counts again as an item


class _TooMany(Exception):
    pass


def _reply(message: bytes) -> tuple[int, bytes]:
    reply = RateLimitResponse.FromString(message)
    body = json.dumps(json_format.MessageToDict(reply), separators=(",", ":")).encode()
    return 200 if reply.overall_code == reply.OK else 429, body


# Protobuf's JSON is pure Python, and costs several times what a decision does.
_short_reply: Final = lru_cache(maxsize=1024)(_reply)


class _Caller:
    timeout = inf

    def __init__(self, request: Request) -> None:
        self._request = request

    @property
    def traceparent(self) -> bytes:
        return self._request.traceparent

    def reply(self, message: bytes) -> bool:
        status, body = _short_reply(message) if len(message) < 1000 else _reply(message)
        return self._request.respond(status, [("Content-Type", "application/json")], body)

    def fail(self, status: Status, message: str) -> None:
        code = 503 if status is Status.UNAVAILABLE else 400
        self._request.respond_with_text(code, f"{printable(message)}\n")

    def if_unheard(self, undo: Callable[[], object]) -> None:
        """HTTP/1.1 cannot say."""


class _Entry(TypedDict):
    key: bytes
    value: NotRequired[bytes]


class _Descriptor(TypedDict):
    entries: list[_Entry]


@with_config(ConfigDict(extra="forbid"))
class _Usual(TypedDict):
    """The fields that most requests have, which protobuf can take without its JSON reader."""

    domain: bytes
    descriptors: list[_Descriptor]


_USUAL: Final = TypeAdapter(_Usual)


def _encode(body: bytes) -> bytes:
    if len(body) < 10_000:
        with suppress(ValidationError):
            usual: Any = _USUAL.validate_json(body)
            return RateLimitRequest(**usual).SerializeToString()
    return _encode_any(body)


def _encode_any(body: bytes) -> bytes:
    objects = 0

    def text_as_bytes(fields: dict[str, Any]) -> dict[str, Any]:
        nonlocal objects
        objects += 1 + sum(len(each) for each in fields.values() if isinstance(each, list))
        if objects > _MAX_OBJECTS:
            raise _TooMany
        if not all(map(str.isascii, fields)):
            raise ValueError(f"unknown field among {list(fields)!a}")
        # Our message has bytes where Envoy's has text, and JSON spells bytes in base64.
        for name in fields.keys() & {"domain", "key", "value"}:
            if isinstance(fields[name], str):
                fields[name] = b64encode(fields[name].encode(errors="surrogatepass")).decode()
            elif fields[name] is not None:
                raise ValueError(f'"{name}" must be a string')
        return fields

    fields = json.loads(body.decode("utf-8-sig", "surrogateescape"), object_hook=text_as_bytes)
    if not isinstance(fields, dict):
        raise ValueError("expected an object")
    try:
        return json_format.ParseDict(fields, RateLimitRequest()).SerializeToString()
    except Exception as error:  # for odd values, it raises more kinds than ParseError
        raise ValueError(error) from None


def should_rate_limit(service: EnvoyService, request: Request) -> None:
    caller = _Caller(request)
    if request.is_too_large:
        return service.too_large(caller)
    try:
        message = _encode(request.body)
    except _TooMany:
        service.too_large(caller, f"{MAX_CHARGES} descriptors or {MAX_ENTRIES} entries")
    except (ValueError, RecursionError) as error:
        caller.fail(Status.INVALID_ARGUMENT, f"not a RateLimitRequest in JSON: {error!s:.300}")
    else:
        service.method.handle(caller, message)
