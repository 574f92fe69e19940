"""A gRPC load generator that costs less than the servers it measures.

It writes HTTP/2 frames directly, with Envoy's headers, and keeps every reply to be checked later.
"""

import select
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from harness.wire import (
    ACK,
    DATA,
    END_HEADERS,
    END_STREAM,
    FRAME,
    GOAWAY,
    GREETING,
    HEADERS,
    PING,
    RESET,
    SETTINGS,
    WINDOW,
    frame,
    grpc_message,
)


@dataclass
class Shape:
    name: str
    connections: int
    in_flight: int  # on each connection
    rate: float = 0  # if set, calls leave on this schedule whether or not earlier ones are back


@dataclass
class Run:
    replies: list[bytes | None]  # None where the call failed
    latencies: list[float] = field(default_factory=list)
    seconds: float = 0


class Connection:
    def __init__(self, port: int, path: str, timeout_ms: int = 5000) -> None:
        self.socket = socket.create_connection(("127.0.0.1", port))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.open: dict[int, tuple[int, float]] = {}  # stream: (call, start)
        self.unsent = [GREETING, frame(WINDOW, 0, 0, (2**30).to_bytes(4))]
        self._stream = -1
        self._unread = b""
        fields = {
            ":path": path,
            ":authority": "ratelimit",
            "te": "trailers",
            "grpc-timeout": f"{timeout_ms}m",
            "content-type": "application/grpc",
            "x-envoy-internal": "true",
            "x-forwarded-for": "127.0.0.1",
            "x-envoy-expected-rq-timeout-ms": str(timeout_ms),
        }
        # HPACK: the first call adds the fields to the server's table, and later ones refer to it.
        post_http = b"\x83\x86"
        self._headers = post_http + b"".join(
            b"\x40%c%b%c%b" % (len(name), name.encode(), len(value), value.encode())
            for name, value in fields.items()
        )
        self._indexed = post_http + bytes(range(0x80 + 61 + len(fields), 0x80 + 61, -1))

    def call(self, index: int, message: bytes, start: float, parent: bytes = b"") -> None:
        self._stream = stream = self._stream + 2
        self.open[stream] = index, start
        # A header that is new in each call stays out of the table, which it would only churn.
        traced = parent and b"\x00\x0btraceparent%c%b" % (len(parent), parent)
        self.unsent += (
            frame(HEADERS, END_HEADERS, stream, self._headers + traced),
            frame(DATA, END_STREAM, stream, grpc_message(message)),
        )
        self._headers = self._indexed

    def acknowledge_settings(self) -> None:
        """Ahead of time, for a caller that will not read them."""
        self.unsent.append(frame(SETTINGS, ACK, 0))

    def flush(self) -> None:
        if self.unsent:
            self.socket.sendall(b"".join(self.unsent))
            self.unsent.clear()

    def read(self, run: Run) -> None:
        received = self.socket.recv(1 << 18)
        if not received:
            raise ConnectionError("the server closed the connection")
        now = time.perf_counter()
        data, at = self._unread + received, 0
        while at + 9 <= len(data):
            head, flags, stream = FRAME.unpack_from(data, at)
            kind, end = head & 255, at + 9 + (head >> 8)
            if end > len(data):
                break
            if kind == DATA:
                index = self.open[stream][0]
                run.replies[index] = (run.replies[index] or b"") + data[at + 9 : end]
            elif (kind == HEADERS and flags & END_STREAM) or kind == RESET:
                if stream in self.open:
                    run.latencies.append(now - self.open.pop(stream)[1])
            elif kind in (SETTINGS, PING) and not flags & ACK:
                self.unsent.append(frame(kind, ACK, 0, data[at + 9 : end] * (kind == PING)))
            elif kind == GOAWAY:
                raise ConnectionError(f"the server sent GOAWAY {data[at + 9 : end]!r}")
            at = end
        self._unread = data[at:]


def drive(
    port: int, path: str, shape: Shape, messages: Sequence[bytes], parents: Sequence[bytes] = ()
) -> Run:
    """Send each message once, with its `traceparent` if those are given."""
    parents = parents or [b""] * len(messages)
    connections = [Connection(port, path) for _ in range(shape.connections)]
    by_socket = {each.socket: each for each in connections}
    sockets = list(by_socket)
    run = Run([None] * len(messages))
    for connection in connections:  # Until it has greeted us, a server may take only 64 KB.
        connection.flush()
        connection.read(run)
    sent, ready = 0, connections
    began = time.perf_counter()
    while len(run.latencies) < len(messages):
        now, pause = time.perf_counter(), 10.0
        if shape.rate:
            # Latency counts from the scheduled time, so a stall cannot hide the calls behind it.
            while sent < len(messages) and (due := began + sent / shape.rate) <= now:
                connections[sent % len(connections)].call(sent, messages[sent], due, parents[sent])
                sent += 1
            if sent < len(messages):
                pause = due - now
            ready = connections
        for connection in ready:
            while (
                not shape.rate and len(connection.open) < shape.in_flight and sent < len(messages)
            ):
                connection.call(sent, messages[sent], now, parents[sent])
                sent += 1
            connection.flush()
        ready = [by_socket[each] for each in select.select(sockets, [], [], pause)[0]]
        if not ready and pause == 10:
            raise TimeoutError("the server stopped answering")
        for connection in ready:
            connection.read(run)
    run.seconds = time.perf_counter() - began
    for each in sockets:
        each.close()
    run.replies = [reply and reply[5:] for reply in run.replies]
    return run
