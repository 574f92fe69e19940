"""ratekeeper.v1.Limiter on the HTTP port, in the Connect protocol's unary JSON form."""

import asyncio
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from math import inf
from typing import Final, NamedTuple

from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from ratekeeper.v1 import limiter_pb2
from ratekeeper_server.frontends import api
from ratekeeper_server.frontends.call import Call
from ratekeeper_server.frontends.connect_error import JSON_TYPE, ConnectError
from ratekeeper_server.frontends.connect_json import from_json, to_json
from ratekeeper_server.rpc.compression import gunzip
from ratekeeper_server.rpc.grpc_method import Method, Status
from ratekeeper_server.rpc.http import MAX_REQUEST, Headers, Request, WithOwnErrors, in_task
from ratekeeper_server.rpc.listener import BULKY
from ratekeeper_server.text import quoted, suggest, text_of

MAX_BACKLOG: Final = 16 * MAX_REQUEST  # This many bytes of requests may wait for the thread.

# Protobuf's JSON is pure Python. Past these sizes it takes milliseconds, and so runs in a thread.
_FEW_VALUES: Final = 500
_SHORT_REPLY: Final = 2000  # This is in bytes.

_TIMEOUT: Final = re.compile(rb"(?!0+$)\d{1,10}")


class _Procedure(NamedTuple):
    """One method of the service, with the messages that it takes and gives."""

    method: Method
    takes: type[Message]
    gives: type[Message]


def _check_protocol(headers: dict[bytes, bytes]) -> None:
    """Raises ConnectError."""
    # A browser sends this type to another site only after a preflight, which gets no consent here.
    if headers.get(b"content-type", b"").partition(b";")[0].rstrip() != b"application/json":
        accepted = [("Accept-Post", "application/json")]
        raise ConnectError(
            Status.UNIMPLEMENTED, "send Content-Type: application/json", 415, accepted
        )
    if headers.get(b"connect-protocol-version", b"1") != b"1":
        raise ConnectError(Status.INVALID_ARGUMENT, "Connect-Protocol-Version must be 1")


def _timeout(stated: bytes | None) -> float:
    """Return the caller's timeout in seconds. Raises ConnectError."""
    if stated is None:
        return inf
    if not _TIMEOUT.fullmatch(stated):
        reason = "Connect-Timeout-Ms must be a positive whole number of up to 10 digits"
        raise ConnectError(Status.INVALID_ARGUMENT, reason)
    return int(stated) / 1000


def _decompressed(body: bytes, encoding: bytes | None) -> bytes:
    """Return the body, cut off just past MAX_REQUEST. Raises ConnectError."""
    if not encoding or encoding == b"identity":
        return body
    if encoding != b"gzip":
        reason = f"the encoding {quoted(text_of(encoding))} is not supported; use gzip or identity"
        raise ConnectError(Status.UNIMPLEMENTED, reason, headers=[("Accept-Encoding", "gzip")])
    try:
        return gunzip(body, MAX_REQUEST)
    except ValueError as error:
        raise ConnectError(Status.INVALID_ARGUMENT, f"the body is {error}") from None


class _Call(Call):
    """Stands in for a gRPC call, so that the same handlers serve it."""

    def __init__(self, request: Request, procedure: _Procedure, thread: ThreadPoolExecutor) -> None:
        self.timeout = inf
        self._request, self._procedure, self._thread = request, procedure, thread
        self._undo: Callable[[], object] | None = None

    @property
    def traceparent(self) -> bytes:
        return self._request.traceparent

    def handle(self, message: bytes) -> None:
        self._procedure.method.handle(self, message)

    def handle_too_large(self) -> None:
        self._procedure.method.on_too_large(self)

    def reply(self, message: bytes) -> bool:
        if len(message) <= _SHORT_REPLY:
            return self._request.respond(200, (JSON_TYPE,), to_json(self._procedure.gives, message))
        in_task(partial(self._reply_at_length, message))(self._request)
        return True

    async def _reply_at_length(self, message: bytes, request: Request) -> None:
        converting = self._thread.submit(to_json, self._procedure.gives, message)
        if (
            not request.respond(200, (JSON_TYPE,), await asyncio.wrap_future(converting))
            and self._undo
        ):
            self._undo()

    def fail(self, status: Status, message: str) -> None:
        ConnectError(status, message).send(self._request)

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
        ConnectError(Status.UNAUTHENTICATED, message, headers=headers).send(request)

    def __call__(self, request: Request) -> None:
        try:
            self._serve(request)
        except ConnectError as error:
            error.send(request)

    def _procedure_of(self, request: Request) -> _Procedure:
        """Raises ConnectError."""
        name = text_of(request.rest)
        if name not in self._procedures:
            reason = f"there is no method {quoted(name)}; {suggest(name, self._procedures)}"
            raise ConnectError(Status.UNIMPLEMENTED, reason, 404)
        if request.method != b"POST":
            raise ConnectError(Status.UNIMPLEMENTED, "use POST", 405, [("Allow", "POST")])
        return self._procedures[name]

    def _serve(self, request: Request) -> None:
        """Raises ConnectError."""
        procedure = self._procedure_of(request)
        call = _Call(request, procedure, self._thread)
        if request.is_too_large:
            return call.handle_too_large()
        headers = {name.lower(): value.strip().lower() for name, value in request.headers}
        _check_protocol(headers)
        call.timeout = _timeout(headers.get(b"connect-timeout-ms"))
        body = _decompressed(request.body, headers.get(b"content-encoding"))
        if len(body) <= BULKY and body.count(b",") < _FEW_VALUES:
            call.handle(from_json(procedure.takes, body))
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
            message = await asyncio.wrap_future(self._thread.submit(from_json, kind, body))
        except ConnectError as error:
            return error.send(request)
        finally:
            self._backlog -= len(body)
        call.timeout -= time.monotonic() - began
        if call.timeout > 0:
            call.handle(message)
        else:
            call.fail(Status.DEADLINE_EXCEEDED, "the timeout passed while the call was being read")
