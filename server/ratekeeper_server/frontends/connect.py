"""ratekeeper.v1.Limiter on the HTTP port, in the Connect protocol's unary JSON form."""

import asyncio
import json
import re
import time
from base64 import b64encode
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from math import inf
from typing import Any, Final, NamedTuple, cast

from google.protobuf import json_format
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from ratekeeper.v1 import limiter_pb2
from ratekeeper_server.frontends import api
from ratekeeper_server.model import MAX_ENTRIES
from ratekeeper_server.rpc import grpc
from ratekeeper_server.rpc.compression import gunzip
from ratekeeper_server.rpc.grpc import Status
from ratekeeper_server.rpc.http import MAX_REQUEST, Headers, Request, WithOwnErrors, in_task
from ratekeeper_server.rpc.listener import BULKY
from ratekeeper_server.text import printable, quoted, suggest, text_of

MAX_ITEMS: Final = 50_000  # A body within MAX_REQUEST has more only if its items are nearly empty.
MAX_BACKLOG: Final = 16 * MAX_REQUEST  # This many bytes of requests may wait for the thread.

# Protobuf's JSON is pure Python. Past these sizes it takes milliseconds, and so runs in a thread.
_FEW_VALUES: Final = 500
_SHORT_REPLY: Final = 2000  # bytes

_JSON: Final = ("Content-Type", "application/json")
_ANSWERED: Final = ("Trailer-Ratekeeper-Answered", "1")
_TIMEOUT: Final = re.compile(rb"(?!0+$)\d{1,10}")
_SURROGATE: Final = re.compile("[\ud800-\udfff]")
_HTTP_STATUS: Final = {
    Status.INVALID_ARGUMENT: 400,
    Status.UNAUTHENTICATED: 401,
    Status.NOT_FOUND: 404,
    Status.RESOURCE_EXHAUSTED: 429,
    Status.UNIMPLEMENTED: 501,
    Status.UNAVAILABLE: 503,
    Status.DEADLINE_EXCEEDED: 504,
}


class _Error(Exception):
    """A Connect error. The protocol has its own HTTP status for some that come before a call."""

    def __init__(
        self, status: Status, message: str, http_status: int = 0, headers: Headers = ()
    ) -> None:
        self._fields = {"code": status.name.lower(), "message": printable(message[:500])}
        self._http_status = http_status or _HTTP_STATUS.get(status, 500)
        self._headers = headers

    def send(self, request: Request) -> None:
        request.respond(self._http_status, (_JSON, _ANSWERED, *self._headers), _dump(self._fields))


class _Procedure(NamedTuple):
    """One method of the service, with the messages that it takes and gives."""

    method: grpc.Method
    takes: type[Message]
    gives: type[Message]


def _dump(fields: object) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode()


def _to_json(kind: type[Message], message: bytes) -> bytes:
    """Write defaults out too, since a refusal would otherwise have no `allowed` at all."""
    reply = kind.FromString(message)
    return _dump(json_format.MessageToDict(reply, always_print_fields_with_no_presence=True))


def _from_json(kind: type[Message], body: bytes) -> bytes:
    """Return the message that gRPC would have brought. Raises _Error."""
    items = 0

    def read_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        nonlocal items
        fields = _encodable(pairs)
        for name, value in fields.items():
            if name == "attributes" and isinstance(value, dict):
                raise ValueError('write attributes as a list, [{"name": "user", "value": "kim"}]')
            _check_types(name, value)
            if isinstance(value, list):
                del value[MAX_ENTRIES + 1 :]  # The handlers need no more to refuse the list.
                items += len(value)
        if items > MAX_ITEMS:
            reason = f"the call has more than {MAX_ITEMS} checks and attributes"
            raise _Error(Status.RESOURCE_EXHAUSTED, reason)
        return fields

    try:
        text = body.decode(errors="surrogateescape").removeprefix("\ufeff")
        fields = json.loads(text, object_pairs_hook=read_object, strict=False)
        if not isinstance(fields, dict):
            raise ValueError("expected an object")
        return json_format.ParseDict(fields, kind()).SerializeToString()
    except _Error:
        raise
    except Exception as error:  # For odd values, protobuf raises more kinds than ParseError.
        reason = f"not a {kind.__name__} in JSON: {error!s:.500}".replace("\n", "")
        raise _Error(Status.INVALID_ARGUMENT, reason) from None


def _check_types(name: str, value: object) -> None:
    """Refuse what protobuf would misread, or would blame on nothing. Raises ValueError."""
    if name == "costs" and isinstance(value, dict):
        for cost, amount in value.items():
            if amount is None or isinstance(amount, bool):
                raise ValueError(
                    f"the cost {quoted(cost)} must be a number, not {json.dumps(amount)}"
                )
    elif name == "cost" and value is None:  # JavaScript writes NaN so, and a settlement reads 0.
        raise ValueError("`cost` must be a number, not null")
    elif name == "attributes" and isinstance(value, list):
        for each in value[:MAX_ENTRIES]:
            if isinstance(each, dict) and not isinstance(each.get("value"), str | None):
                raise ValueError(f"the value of {quoted(str(each.get('name')))} must be a string")


def _encodable(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return an object's fields without lone surrogates, which a protobuf string cannot hold.

    An end user can write them, so they must not cause an error. An attribute's value gets the bytes
    that the Python client sends for it, and thus the same count. Raises ValueError.
    """
    fields: dict[str, Any] = {}
    raw = {}
    for name, value in pairs:
        if isinstance(value, str) and _SURROGATE.search(value):
            if name == "value":
                raw["rawValue"], value = b64encode(value.encode(errors="surrogatepass")), ""
            else:
                value = _escaped(value)
        name = _escaped(name)
        if name in fields:
            raise ValueError(f"the field {quoted(name)} is there twice")
        fields[name] = value
    return fields | raw


def _escaped(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _check_protocol(headers: dict[bytes, bytes]) -> None:
    """Raises _Error."""
    # A browser sends this type to another site only after a preflight, which gets no consent here.
    if headers.get(b"content-type", b"").partition(b";")[0].rstrip() != b"application/json":
        accepted = [("Accept-Post", "application/json")]
        raise _Error(Status.UNIMPLEMENTED, "send Content-Type: application/json", 415, accepted)
    if headers.get(b"connect-protocol-version", b"1") != b"1":
        raise _Error(Status.INVALID_ARGUMENT, "Connect-Protocol-Version must be 1")


def _timeout(stated: bytes | None) -> float:
    """Return the caller's timeout in seconds. Raises _Error."""
    if stated is None:
        return inf
    if not _TIMEOUT.fullmatch(stated):
        reason = "Connect-Timeout-Ms must be a positive whole number of up to 10 digits"
        raise _Error(Status.INVALID_ARGUMENT, reason)
    return int(stated) / 1000


def _decompressed(body: bytes, encoding: bytes | None) -> bytes:
    """Return the body, cut off just past MAX_REQUEST. Raises _Error."""
    if not encoding or encoding == b"identity":
        return body
    if encoding != b"gzip":
        reason = f"the encoding {quoted(text_of(encoding))} is not supported; use gzip or identity"
        raise _Error(Status.UNIMPLEMENTED, reason, headers=[("Accept-Encoding", "gzip")])
    try:
        return gunzip(body, MAX_REQUEST)
    except ValueError as error:
        raise _Error(Status.INVALID_ARGUMENT, f"the body is {error}") from None


class _Call(api.Call):
    """Stands in for a gRPC call, so that the same handlers serve it."""

    def __init__(self, request: Request, procedure: _Procedure, thread: ThreadPoolExecutor) -> None:
        self.timeout = inf
        self._request, self._procedure, self._thread = request, procedure, thread
        self._undo: Callable[[], object] | None = None

    @property
    def traceparent(self) -> bytes:
        return self._request.traceparent

    def handle(self, message: bytes) -> None:
        # A `Method` is typed for gRPC's calls, but those of ApiService use only `api.Call`.
        self._procedure.method.on_message(cast(grpc.Call, self), message)

    def handle_too_large(self) -> None:
        self._procedure.method.on_too_large(cast(grpc.Call, self))

    def reply(self, message: bytes) -> bool:
        if len(message) <= _SHORT_REPLY:
            return self._request.respond(200, (_JSON,), _to_json(self._procedure.gives, message))
        in_task(partial(self._reply_at_length, message))(self._request)
        return True

    async def _reply_at_length(self, message: bytes, request: Request) -> None:
        converting = self._thread.submit(_to_json, self._procedure.gives, message)
        if not request.respond(200, (_JSON,), await asyncio.wrap_future(converting)) and self._undo:
            self._undo()

    def fail(self, status: Status, message: str) -> None:
        _Error(status, message).send(self._request)

    def if_unheard(self, undo: Callable[[], object]) -> None:
        """Keep `undo` for a caller who leaves during a long reply's conversion.

        Once a reply has been written, HTTP/1.1 cannot say whether it was heard.
        """
        self._undo = undo


class Connect(WithOwnErrors):
    """The HTTP route for every method of an ApiService."""

    def __init__(self, service: api.ApiService) -> None:
        self._procedures = {
            each.name: _Procedure(
                service.methods[f"/{api.SERVICE}/{each.name}"],
                GetMessageClass(each.input_type),
                GetMessageClass(each.output_type),
            )
            for each in limiter_pb2.DESCRIPTOR.services_by_name["Limiter"].methods
        }
        # More threads would convert no faster, and would take more turns from the event loop.
        self._thread = ThreadPoolExecutor(1, "connect")
        self._backlog = 0

    def unauthenticated(self, request: Request, message: str, headers: Headers) -> None:
        _Error(Status.UNAUTHENTICATED, message, headers=headers).send(request)

    def __call__(self, request: Request) -> None:
        try:
            self._serve(request)
        except _Error as error:
            error.send(request)

    def _procedure_of(self, request: Request) -> _Procedure:
        """Raises _Error."""
        name = text_of(request.rest)
        if name not in self._procedures:
            reason = f"there is no method {quoted(name)}; {suggest(name, self._procedures)}"
            raise _Error(Status.UNIMPLEMENTED, reason, 404)
        if request.method != b"POST":
            raise _Error(Status.UNIMPLEMENTED, "use POST", 405, [("Allow", "POST")])
        return self._procedures[name]

    def _serve(self, request: Request) -> None:
        """Raises _Error."""
        procedure = self._procedure_of(request)
        call = _Call(request, procedure, self._thread)
        if request.is_too_large:
            return call.handle_too_large()
        headers = {name.lower(): value.strip().lower() for name, value in request.headers}
        _check_protocol(headers)
        call.timeout = _timeout(headers.get(b"connect-timeout-ms"))
        body = _decompressed(request.body, headers.get(b"content-encoding"))
        if len(body) <= BULKY and body.count(b",") < _FEW_VALUES:
            call.handle(_from_json(procedure.takes, body))
        elif len(body) > MAX_REQUEST or self._backlog + len(body) > MAX_BACKLOG:
            call.handle_too_large()  # gRPC treats a full buffer in the same way.
        else:
            self._backlog += len(body)
            in_task(partial(self._serve_at_length, call, procedure.takes, body))(request)

    async def _serve_at_length(
        self, call: _Call, kind: type[Message], body: bytes, request: Request
    ) -> None:
        began = time.monotonic()
        try:
            message = await asyncio.wrap_future(self._thread.submit(_from_json, kind, body))
        except _Error as error:
            return error.send(request)
        finally:
            self._backlog -= len(body)
        call.timeout -= time.monotonic() - began
        if call.timeout > 0:
            call.handle(message)
        else:
            call.fail(Status.DEADLINE_EXCEEDED, "the timeout passed while the call was being read")
