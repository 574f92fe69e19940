"""gRPC over libnghttp2. Handlers are callbacks: a call costs no task, future or timer."""

import asyncio
import logging
import re
import struct
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import suppress
from math import inf
from operator import itemgetter
from time import monotonic
from typing import Any, Final, Protocol
from urllib.parse import quote

import ngh2
from ngh2 import DataReceived, NGH2Error, RequestReceived, StreamClosed

from ratekeeper_server.rpc.compression import gunzip
from ratekeeper_server.rpc.grpc_method import MAX_MESSAGE, Method, Status
from ratekeeper_server.rpc.listener import BULKY, Connection, Listener
from ratekeeper_server.rpc.security import find_token, note_bad_token
from ratekeeper_server.rpc.traceparent import TRACEPARENT, find_traceparent

log = logging.getLogger(__name__)

MAX_STREAMS: Final = 4096  # on one connection
MAX_BUFFERED: Final = 32 << 20  # unfinished messages, over all connections
_CALL_BYTES: Final = 1000  # roughly, for an open stream
# So many bytes are read between two looks at the load. A larger slice costs less for each call, but
# is too coarse for callers whose timeout is short.
_SLICE: Final = 16 << 10
_SHORT_SLICE: Final = 8 << 10
_SHORT_TIMEOUT: Final = 0.1
_FEW_CALLS: Final = 1024  # bytes
# One turn of the loop reads this many bytes for each second of the callers' timeout. If it read all
# that has come, the first calls would run out of time before any of them could be answered.
_TURN_BYTES: Final = 400_000

_PREFIX: Final = struct.Struct(">BI")  # whether compressed, length
_HEADERS: Final = ((b":status", b"200"), (b"content-type", b"application/grpc"))
_OK: Final = ((b"grpc-status", b"0"),)
# grpcio reports a dead connection as UNAVAILABLE too, so a client needs this to tell the two apart.
_ANSWERED: Final = b"ratekeeper-answered", b"1"
_ON_ERRORS: Final = _ANSWERED, (b"grpc-accept-encoding", b"identity,gzip")
_READ: Final = b":path", b"grpc-timeout"
_ALWAYS_SENT: Final = b":method", b":scheme", b":authority", b"te", b"content-type"
_TIMEOUT: Final = re.compile(rb"(\d{1,8})([HMSmun])")
_SECONDS: Final = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
# Envoy resets each call that times out. The default allowance would answer a slow moment by
# closing the connection, and failing its other calls too.
_CONFIG: Final = ngh2.Configuration(
    stream_reset_rate_limit=(10**6, 10**6), glitch_rate_limit=(10**6, 10**6)
)

type Headers = tuple[tuple[bytes, bytes], ...]


class Load(Protocol):
    """Tells the server whether the service behind it keeps up."""

    def must_pause(self) -> bool: ...
    def must_shed(self, timeout: float, waited: float) -> bool: ...
    def count_shed(self) -> None: ...


def _fail_for_bug(call: Call) -> None:
    log.exception("a gRPC handler failed")
    call.fail(Status.INTERNAL, "the handler failed")


class Call:
    """One call. Whatever is sent after its end, or after the caller left, is dropped."""

    __slots__ = ("_connection", "_started", "_stream", "buffer", "method", "timeout", "traceparent")

    def __init__(
        self,
        connection: _Connection,
        stream: int,
        method: Method,
        timeout: float,
        traceparent: bytes,
    ) -> None:
        self._connection = connection
        self._stream = stream
        self._started = False
        self.buffer: bytearray | None = None
        self.method = method
        self.timeout = timeout  # in seconds; the handler keeps to it
        self.traceparent = traceparent  # Only a server that is told to trace reads this header.

    def reply(self, message: bytes) -> bool:
        """Send the only message and end the call. Returns whether the caller was still there."""
        connection, stream = self._connection, self._stream
        if connection.calls.pop(stream, None) is None:
            return False
        if self.buffer:
            connection.discard(self)
        connection.replies[stream] = message
        if not connection.flush_due:
            connection.flush_soon()
        return True

    def if_unheard(self, undo: Callable[[], object]) -> None:
        """After `reply`: what to do if the caller's reset turns out to have crossed it."""
        answered = self._connection.answered
        answered[self._stream] = undo
        if len(answered) > MAX_STREAMS:
            answered.popitem(last=False)

    def send(self, message: bytes) -> None:
        """Send one message of a stream."""
        connection = self._connection
        if self._stream in connection.calls:
            with suppress(NGH2Error):
                if not self._started:
                    self._started = True
                    connection.http2.send_response(self._stream, _HEADERS)
                connection.http2.send_data(self._stream, _PREFIX.pack(0, len(message)) + message)
            connection.flush_soon()

    def finish(self) -> None:
        self._end(_OK)

    def fail(self, status: Status, message: str) -> None:
        text = quote(message[:500], safe=" !\"#$&'()*+,/:;<=>?@[]`", errors="replace").encode()
        self._end(((b"grpc-status", b"%d" % status), (b"grpc-message", text.strip()), *_ON_ERRORS))

    def _end(self, trailers: Headers) -> None:
        connection = self._connection
        if connection.calls.pop(self._stream, None) is None:
            return
        connection.discard(self)
        with suppress(NGH2Error):
            if self._started:
                connection.http2.send_trailers(self._stream, trailers)
            else:
                connection.http2.send_response(self._stream, _HEADERS + trailers, end_stream=True)
        connection.flush_soon()


_UNKNOWN_METHOD: Final = Status.UNIMPLEMENTED, "unknown method"
_NO_TOKEN: Final = Status.UNAUTHENTICATED, "the token is missing or wrong"
_NO_METHOD: Final = Method(())


class _Connection(Connection):
    def __init__(self, server: GrpcServer) -> None:
        super().__init__(server)
        self._server = server
        self.http2 = ngh2.Connection(ngh2.Role.SERVER, _CONFIG)
        self.calls: dict[int, Call] = {}
        self.answered: OrderedDict[int, Callable[[], object]] = OrderedDict()
        self.buffered = 0
        self.flush_due = False
        self.replies: dict[int, bytes] = {}  # The next flush sends these, in one short loop.
        self._gathered: dict[Call, object] = {}  # These calls have one method, and wait for a step.
        # A gateway sends the same headers every time, so the last reading is kept.
        self._header_count = 0
        self._pick: Callable[[Headers], object] = tuple  # those that it depended on
        self._picked: object = ()
        self._method = self._gathered_method = _NO_METHOD
        self._refusal: tuple[Status, str] | None = _UNKNOWN_METHOD
        self._timeout = inf
        self._traceparent_at = 0  # This is 0 if there is none, since a pseudo-header comes first.
        self._closing = False
        self._is_shedding = False
        self._unread = b""  # This input waits for the service to catch up.
        self._unread_since = 0.0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.http2.initiate_connection(
            {
                ngh2.Setting.MAX_CONCURRENT_STREAMS: MAX_STREAMS,
                ngh2.Setting.INITIAL_WINDOW_SIZE: MAX_MESSAGE,
            }
        )
        self.http2.set_local_window_size(4 * MAX_MESSAGE)
        self.flush_soon()

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        for stream in list(self.calls):
            self._cancel(stream)

    def data_received(self, data: bytes) -> None:
        if self._unread:
            self._unread += data
            self.transport.pause_reading()
        else:
            self._read(data)

    def _read(self, data: bytes, waited: float = 0) -> None:
        """Read slices, and leave the rest for a later turn if the service is behind."""
        server, at, is_many = self._server, 0, len(data) > _FEW_CALLS
        while at < len(data):
            if (is_many or self.calls) and server.load.must_shed(self._timeout, waited):
                self._shed()
            # A new caller gets a few calls in, so that probes are answered.
            size = _SHORT_SLICE if self._timeout < _SHORT_TIMEOUT else _SLICE
            end = at + (size if self.has_called else _FEW_CALLS)
            if self._is_shedding:
                end = len(data)
            elif is_many:
                if self.has_spent_turn or (at and server.load.must_pause()):
                    return self._pause(data[at:], waited)
                server.count_input(min(end, len(data)) - at)
            self._feed(data[at:end])
            at = end
        if self.transport.is_closing():
            return
        if len(self.calls) > 64 and server.load.must_pause():
            return self._pause(b"", 0)
        if self.buffered > BULKY:
            self.wait_for_turn()
        if self.held or len(self.calls) > 64:
            self._weigh()
        if not self.flush_due and self.http2.want_write:
            self.flush_soon()

    @property
    def has_spent_turn(self) -> bool:
        """Whether this turn of the loop has read all that this caller's timeout allows."""
        return self._server.turn_bytes > self._timeout * _TURN_BYTES

    def _pause(self, unread: bytes, waited: float) -> None:
        if not self.transport.is_closing():
            self._unread, self._unread_since = unread, monotonic() - waited
            self.transport.pause_reading()
            self._server.resume_later(self)
            self._weigh()
            self.flush_soon()

    def resume(self) -> None:
        unread, self._unread = self._unread, b""
        if not self.transport.is_closing():
            if not self.is_deaf:
                self.transport.resume_reading()
            self._read(unread, monotonic() - self._unread_since)

    def _shed(self) -> None:
        """Refuse all the calls that we have not read. One by one, that would take all our time."""
        if self.has_called and not self._is_shedding:
            self._is_shedding = True
            self._server.load.count_shed()
            with suppress(NGH2Error):
                self.http2.send_goaway()
            self.flush()

    def _weigh(self) -> None:
        self.hold(self.http2.queued_body_size() + _CALL_BYTES * len(self.calls) + len(self._unread))

    def _feed(self, data: bytes) -> None:
        if self.transport.is_closing():
            return
        try:
            self.http2.receive_data(data)
        except NGH2Error:
            return self.abort()
        calls = self.calls
        event: Any
        for event in self.http2.events():
            kind = type(event)
            if kind is StreamClosed:
                if event.stream_id in calls:
                    self._cancel(event.stream_id)
            elif kind is RequestReceived:
                headers = event.headers
                if len(headers) != self._header_count or self._pick(headers) != self._picked:
                    self._read_headers(headers)
                traceparent = b""
                if self._traceparent_at:
                    name, traceparent = headers[self._traceparent_at]
                    if name != TRACEPARENT:
                        self._read_headers(headers)
                        traceparent = find_traceparent(headers)
                stream = event.stream_id
                calls[stream] = call = Call(self, stream, self._method, self._timeout, traceparent)
                if self._refusal:
                    call.fail(*self._refusal)
                    if self._refusal is _NO_TOKEN:
                        note_bad_token()
                elif event.end_stream:
                    self._receive(call, b"", ended=True)
            elif kind is DataReceived:
                if found := calls.get(event.stream_id):
                    self._receive(found, event.data, event.end_stream)
            elif kind is ngh2.StreamReset:
                if event.error_code and event.stream_id in self.answered:
                    self.answered.pop(event.stream_id)()
            elif kind is ngh2.TrailersReceived:
                if event.stream_id in calls:
                    self._receive(calls[event.stream_id], b"", ended=True)
            elif kind is ngh2.PingAcknowledged and self._closing:
                self.http2.send_goaway()
        if self._gathered:
            self._handle_gathered()

    def _handle_gathered(self) -> None:
        gathered, self._gathered = self._gathered, {}
        for step in self._gathered_method.steps:
            for call, work in gathered.items():
                if work is not None:
                    try:
                        gathered[call] = step(call, work)
                    except Exception:
                        gathered[call] = None
                        _fail_for_bug(call)

    def _read_headers(self, headers: Headers) -> None:
        fields = dict(headers)
        timeout = _TIMEOUT.fullmatch(fields.get(b"grpc-timeout", b""))
        if self._server.is_traced and (parent := fields.get(TRACEPARENT)):
            self._traceparent_at = headers.index((TRACEPARENT, parent))
        else:
            self._traceparent_at = 0
        self._pick = self._picker(headers, has_timeout=bool(timeout))
        self._header_count, self._picked = len(headers), self._pick(headers)
        self._method = self._server.methods.get(fields.get(b":path", b""), _NO_METHOD)
        self._refusal = _UNKNOWN_METHOD if self._method is _NO_METHOD else None
        token = self._server.token
        if token and not self._method.is_public and find_token(token, headers) is None:
            self._refusal = _NO_TOKEN
        self.has_called |= not self._refusal
        self._timeout = int(timeout[1]) * _SECONDS[timeout[2]] if timeout else inf

    def _picker(self, headers: Headers, has_timeout: bool) -> Callable[[Headers], object]:
        """Return what picks the headers that a reading depends on, but for `traceparent`.

        A header that is missing could turn up in the place of any other.
        """
        parent_at = self._traceparent_at
        if self._server.token or not has_timeout:
            return itemgetter(slice(parent_at), slice(parent_at + 1, None)) if parent_at else tuple
        names = enumerate(name for name, _ in headers)
        if self._server.is_traced and not parent_at:
            return itemgetter(*[at for at, name in names if name not in _ALWAYS_SENT])
        return itemgetter(*[at for at, name in names if name in _READ])

    def _receive(self, call: Call, data: bytes, ended: bool) -> None:
        method = call.method
        if (
            ended
            and call.buffer is None
            and len(data) >= 5
            and _PREFIX.unpack_from(data) == (0, len(data) - 5)
            and not method.streams_requests
        ):
            if method is not self._gathered_method:
                self._handle_gathered()
                self._gathered_method = method
            self._gathered[call] = data[5:]
            return
        self._handle_gathered()  # Messages are handled in the order of their arrival.
        try:
            self._assemble(call, data, ended)
        except Exception:
            _fail_for_bug(call)

    def _assemble(self, call: Call, data: bytes, ended: bool) -> None:
        """Handle messages that are compressed, or do not come as exactly one frame."""
        if call.buffer is None:
            call.buffer = bytearray()
        buffer, method = call.buffer, call.method
        buffer += data
        self._count_buffered(len(data))
        while len(buffer) >= 5:
            compressed, length = _PREFIX.unpack_from(buffer)
            if length > MAX_MESSAGE:
                method.on_too_large(call)
                return
            size = 5 + length
            if len(buffer) > size and not method.streams_requests:
                return call.fail(Status.INTERNAL, "this method takes one message")
            if len(buffer) < size or not (ended or method.streams_requests):
                break
            message = bytes(buffer[5:size])
            del buffer[:size]
            self._count_buffered(-size)
            try:
                message = gunzip(message, MAX_MESSAGE) if compressed else message
            except ValueError as error:
                return call.fail(
                    Status.UNIMPLEMENTED, f"only gzip is supported, and this is {error}"
                )
            if len(message) > MAX_MESSAGE:
                method.on_too_large(call)
                return
            method.handle(call, message)
            if not method.streams_requests:
                return
            self._weigh()
            if self.transport.is_closing():
                return
        if ended and (buffer or not method.streams_requests):
            call.fail(Status.INTERNAL, "the request ended before its message did")
        elif ended:
            call.finish()
        elif self._server.buffered > MAX_BUFFERED:
            greediest = max(self._server.connections, key=lambda each: each.buffered)
            largest = max(greediest.calls.values(), key=lambda each: len(each.buffer or b""))
            largest.method.on_too_large(largest)

    def _count_buffered(self, change: int) -> None:
        self.buffered += change
        self._server.buffered += change

    def discard(self, call: Call) -> None:
        if call.buffer:
            self._count_buffered(-len(call.buffer))
            call.buffer.clear()

    def _cancel(self, stream: int) -> None:
        call = self.calls.pop(stream)
        self.discard(call)
        if call.method.on_cancel:
            self._handle_gathered()  # A handler must hear of a call before it hears of its end.
            call.method.on_cancel(call)

    def flush_soon(self) -> None:
        if not self.flush_due:
            self.flush_due = True
            self._server.flush_soon(self)

    def flush(self) -> None:
        self.flush_due = False
        replies, self.replies = self.replies, {}
        if self.transport.is_closing():
            return
        http2 = self.http2
        for stream, message in replies.items():
            try:
                http2.send_response(stream, _HEADERS)
                http2.send_data(stream, _PREFIX.pack(0, len(message)) + message)
                http2.send_trailers(stream, _OK)
            except NGH2Error:  # The caller has reset the call since it was answered.
                continue
        try:
            self.transport.write(http2.data_to_send())
            if not (http2.want_read or http2.want_write):
                self.transport.close()
            elif self.held or http2.queued_body_size():
                self._weigh()
        except NGH2Error:
            self.abort()

    def drain(self) -> None:
        """Ask the caller to move on. Calls sent before it hears of this are still served."""
        self._closing = True
        with suppress(NGH2Error):
            self.http2.send_shutdown_notice()
            self.http2.ping()
        self.flush_soon()


class GrpcServer(Listener[_Connection]):
    """Serves some gRPC methods on one port."""

    def __init__(
        self,
        methods: Mapping[str, Method],
        load: Load,
        token: bytes = b"",
        max_age: float = 0,
        is_traced: bool = False,
    ) -> None:
        super().__init__(lambda: _Connection(self), max_age)
        self.token = token
        self.is_traced = is_traced
        self.load = load
        self._paused: OrderedDict[_Connection, None] = OrderedDict()
        self._resuming: asyncio.Handle | None = None
        self.methods = {path.encode(): method for path, method in methods.items()}
        self.buffered = 0
        self._unflushed: list[_Connection] = []
        self.turn_bytes = 0  # This turn of the loop has read so many, not counting lone calls.

    def count_input(self, size: int) -> None:
        if not self.turn_bytes:
            self.loop.call_soon(setattr, self, "turn_bytes", 0)
        self.turn_bytes += size

    def resume_later(self, connection: _Connection) -> None:
        self._resuming = self._resuming or self.loop.call_later(0.001, self._resume)
        self._paused[connection] = None

    def _resume(self) -> None:
        """Give the paused connections their turns, in order, while the service has room."""
        while self._paused and not self.load.must_pause():
            if next(iter(self._paused)).has_spent_turn:
                self._resuming = self.loop.call_soon(self._resume)
                return
            self._paused.popitem(last=False)[0].resume()
        self._resuming = self.loop.call_later(0.001, self._resume) if self._paused else None

    def flush_soon(self, connection: _Connection) -> None:
        """Each connection gets one write for each turn of the loop."""
        if not self._unflushed:
            self.loop.call_soon(self._flush)
        self._unflushed.append(connection)

    def _flush(self) -> None:
        connections, self._unflushed = self._unflushed, []
        for connection in connections:
            connection.flush()
