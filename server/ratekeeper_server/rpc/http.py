"""HTTP/1.1 over llhttp. Handlers are callbacks: an ASGI stack would cost more than a decision."""

import asyncio
import hmac
import logging
import re
import socket
import ssl
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Final

import httptools

from ratekeeper.shared.pages import status_phrase
from ratekeeper_server.rpc.listener import BULKY, Connection, Listener, widen_datagram_buffer
from ratekeeper_server.rpc.security import find_token, note_bad_token
from ratekeeper_server.rpc.traceparent import find_traceparent

log = logging.getLogger(__name__)

MAX_REQUEST: Final = 1 << 20  # This bounds a request's bytes, with its headers.
MAX_PIPELINED: Final = 64
IDLE_AFTER: Final = 0.25

_FOLDED_LINE: Final = re.compile(rb"\n[ \t]")

Headers = Iterable[tuple[str, str]]


@cache
def _status_line(status: int) -> str:
    return f"HTTP/1.1 {status} {status_phrase(status)}\r\n"


class Request:
    """One HTTP request, which its handler answers with `respond`."""

    __slots__ = ("_connection", "body", "headers", "is_too_large", "keep_alive", "method", "rest")

    _connection: _Connection
    method: bytes
    rest: bytes  # This is the path after the part that chose the handler, without the query.
    headers: list[tuple[bytes, bytes]]
    body: bytes
    is_too_large: bool  # If it is, the headers and the body are missing.
    keep_alive: bool

    def respond(self, status: int, headers: Headers = (), body: bytes = b"") -> bool:
        """Returns whether the caller was still there."""
        connection = self._connection
        if connection.transport.is_closing():
            return False
        head = _status_line(status) + "".join([f"{name}: {value}\r\n" for name, value in headers])
        if status == 204 or status == 304:
            body = b""
        else:
            head += f"Content-Length: {len(body)}\r\n"
        if not self.keep_alive or connection.is_draining:
            head += "Connection: close\r\n"
        connection.transport.write(
            b"%b\r\n%b" % (head.encode(), b"" if self.method == b"HEAD" else body)
        )
        connection.finished(self)
        return True

    def respond_with_text(self, status: int, text: str, headers: Headers = ()) -> bool:
        plain = ("Content-Type", "text/plain; charset=utf-8"), ("X-Content-Type-Options", "nosniff")
        return self.respond(status, (*plain, *headers), text.encode(errors="replace"))

    @property
    def traceparent(self) -> bytes:
        return find_traceparent(self.headers)

    @property
    def peer(self) -> str:
        return str((self._connection.transport.get_extra_info("peername") or ["?"])[0])


Handler = Callable[[Request], object]


@dataclass(frozen=True)
class OneWay:
    """A route whose caller needs no answer, and so may also reach it by logging.

    The port takes syslog datagrams whose message is the route's path, then a space and the token if
    the server has one, and then any headers, each after a tab. A port with TLS takes none, since
    they are not encrypted.
    """

    # It is given the rest of the path, the headers, and the request to answer if there is one.
    act: Callable[[bytes, list[tuple[bytes, bytes]], Request | None], object]

    def __call__(self, request: Request) -> None:
        self.act(request.rest, request.headers, request)


class WithOwnErrors(ABC):
    """A route whose protocol has its own form for telling a caller that the token is wrong."""

    @abstractmethod
    def unauthenticated(self, request: Request, message: str, headers: Headers) -> None: ...


_running: Final[set[asyncio.Task[None]]] = set()  # The loop keeps only weak references to tasks.


def in_task(handle: Callable[[Request], Coroutine[Any, Any, object]]) -> Handler:
    """Make a handler of a coroutine function, which runs in a task for each request."""

    async def guarded(request: Request) -> None:
        try:
            await handle(request)
        except Exception:
            _report_failure(request)

    def start(request: Request) -> None:
        task = asyncio.create_task(guarded(request))
        _running.add(task)
        task.add_done_callback(_running.discard)

    return start


def _report_failure(request: Request) -> None:
    log.exception("an HTTP handler failed")
    request.respond_with_text(500, "the handler failed\n")


class _Connection(Connection):
    def __init__(self, server: HttpServer) -> None:
        super().__init__(server)
        self.is_draining = False
        self._server = server
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)
        # Gateways pass on whatever bytes the end user put in a header.
        self._parser.set_dangerous_leniencies(lenient_headers=True)
        # The first of these requests is being handled.
        self._waiting: deque[tuple[Handler, Request]] = deque()
        self._reset()

    def _reset(self) -> None:
        self._url, self._size = b"", 0
        self._headers: list[tuple[bytes, bytes]] = []
        self._body: list[bytes] = []

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting)

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self._parser = None  # The parser refers back to us, which would make a cycle.
        self._waiting.clear()

    def data_received(self, data: bytes) -> None:
        if len(data) <= BULKY:
            self._feed(data)
        else:
            for at in range(0, len(data), BULKY):
                self._feed(data[at : at + BULKY])
        if self._size or self.held:
            # Each header costs far more as an object than as text.
            self.hold(self._size + 150 * len(self._headers) + 50 * len(self._body))
        if self._size > BULKY:
            self.wait_for_turn()

    def _feed(self, data: bytes) -> None:
        if self._parser is None:
            return  # This is the rest of a request that has been refused.
        self._size += len(data)
        try:
            if self._size > MAX_REQUEST:
                handler = self._route()
                self._headers, self._body = [], []
                self._enqueue(handler, is_last=True, is_too_large=True)
            else:
                self._parser.feed_data(data)
                # The parser copies a whole header again for each line that continues it.
                if self._size > BULKY and not self._body and _FOLDED_LINE.search(data):
                    self._reject("a long header is folded")
        except httptools.HttpParserUpgrade:
            self._parser = None  # That request gets a plain answer, and is the last.
        except httptools.HttpParserError as error:
            self._reject(str(error))

    def _reject(self, reason: str) -> None:
        message = f"not HTTP/1.1: {reason}\n"
        self._enqueue(lambda request: request.respond_with_text(400, message), is_last=True)

    def on_url(self, part: bytes) -> None:
        self._url += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name, value))
        if value == b"100-continue" and name.lower() == b"expect" and self._is_post():
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def _is_post(self) -> bool:
        return self._parser is not None and self._parser.get_method() == b"POST"

    def on_body(self, part: bytes) -> None:
        self._body.append(part)

    def on_message_complete(self) -> None:
        if parser := self._parser:
            is_last = not parser.should_keep_alive() or parser.should_upgrade()
            is_last = is_last or parser.get_http_version() != "1.1"
            self._enqueue(self._route(), is_last or len(self._waiting) >= MAX_PIPELINED)

    def _route(self) -> Handler:
        if self._url[:1] != b"/":
            # Caddy sends the end user's own target in place of the check's if it is an opaque
            # URI, such as `x:*livez`. That must not choose a route.
            return _not_a_path
        first, _, self._url = self._url.partition(b"?")[0][1:].partition(b"/")
        server = self._server
        if server.token and first not in server.public:
            position = find_token(server.token, self._headers)
            if position is None:
                if server.is_for_checks:
                    note_bad_token()
                return partial(_no_token, server.routes.get(first))
            del self._headers[position]  # The token must never become an attribute.
        self.has_called = True
        return server.routes.get(first, _not_found)

    def _enqueue(self, handler: Handler, is_last: bool, is_too_large: bool = False) -> None:
        if self._parser is None:
            return
        request = Request()
        request._connection = self
        request.keep_alive, request.is_too_large = not is_last, is_too_large
        request.method, request.rest = self._parser.get_method(), self._url
        request.headers, request.body = self._headers, b"".join(self._body)
        self._reset()
        if is_last:
            self._parser = None
        self._waiting.append((handler, request))
        if len(self._waiting) == 1:
            self._handle()

    def _handle(self) -> None:
        handler, request = self._waiting[0]
        try:
            handler(request)
        except Exception:
            _report_failure(request)

    def finished(self, request: Request) -> None:
        self._waiting.popleft()
        if request.is_too_large:
            # Closing with input unread would reset the connection, and lose the answer.
            self._listener.loop.call_later(1, self.transport.close)
        elif not request.keep_alive or self.is_draining:
            self.transport.close()
        elif self._waiting:
            self._handle()

    def retire(self) -> None:
        self.is_draining = True  # The next response tells the caller to close.

    def drain(self) -> None:
        self.retire()
        # A busy caller is about to use it, and closing at once would fail that request.
        self._listener.loop.call_later(IDLE_AFTER, self._close_if_idle)

    def _close_if_idle(self) -> None:
        if not self._waiting and not self._size:
            self.transport.close()


def _no_token(route: Handler | None, request: Request) -> None:
    message, challenge = "the token is missing or wrong", [("WWW-Authenticate", "Bearer")]
    if isinstance(route, WithOwnErrors):
        route.unauthenticated(request, message, challenge)
    else:
        request.respond_with_text(401, f"{message}\n", challenge)


def _not_a_path(request: Request) -> None:
    request.respond_with_text(400, "the request's target must begin with /\n")


def _not_found(request: Request) -> None:
    request.respond_with_text(404, "not found\n")


class _SyslogReader(asyncio.DatagramProtocol):
    """Calls a server's `OneWay` routes for messages such as `<190>DATE TAG: /ROUTE/REST TOKEN`."""

    def __init__(self, server: HttpServer) -> None:
        self._server = server

    def datagram_received(self, data: bytes, address: object) -> None:
        call, *lines = data.partition(b": /")[2].split(b"\t")
        path, _, token = call.partition(b" ")
        first, _, rest = path.partition(b"/")
        route, needed = self._server.routes.get(first), self._server.token
        if isinstance(route, OneWay) and (not needed or hmac.compare_digest(token, needed)):
            fields = (line.partition(b": ") for line in lines)
            route.act(rest, [(name, value) for name, _, value in fields], None)


class HttpServer(Listener[_Connection]):
    """Serves some HTTP routes on one port."""

    def __init__(
        self,
        routes: Mapping[str, Handler],
        token: bytes = b"",
        public: Iterable[str] = (),
        max_age: float = 0,
        is_for_checks: bool = False,
    ) -> None:
        """A route is the first segment of a path. The `public` ones need no token."""
        super().__init__(lambda: _Connection(self), max_age)
        self.token, self.is_for_checks = token, is_for_checks
        self.public = {name.encode() for name in public}
        self.routes = {name.encode(): handler for name, handler in routes.items()}
        self._syslog: asyncio.DatagramTransport | None = None

    async def start(self, bound: socket.socket, tls: ssl.SSLContext | None = None) -> None:
        if not tls and any(isinstance(each, OneWay) for each in self.routes.values()):
            await self._listen_for_syslog(bound)
        await super().start(bound, tls)

    async def _listen_for_syslog(self, beside: socket.socket) -> None:
        bound = socket.socket(beside.family, socket.SOCK_DGRAM)
        widen_datagram_buffer(bound)
        # Workers share the UDP port just as they share the TCP port.
        sharing = socket.SOL_SOCKET, socket.SO_REUSEPORT
        bound.setsockopt(*sharing, beside.getsockopt(*sharing))
        try:
            bound.bind(beside.getsockname())
        except OSError as error:
            bound.close()
            log.warning("the HTTP port takes no syslog messages by UDP: %s", error.strerror)
        else:
            self._syslog, _ = await self.loop.create_datagram_endpoint(
                lambda: _SyslogReader(self), sock=bound
            )

    async def stop(self, grace: float) -> None:
        await super().stop(grace)
        if self._syslog:
            self._syslog.close()
