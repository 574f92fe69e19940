"""HAProxy's stream processing offload protocol, version 2, as its SPOE.txt describes it.

The same port takes HAProxy's log, as syslog lines over TCP.
"""

import logging
import socket
from collections.abc import Callable, Iterable
from functools import cache
from typing import Final

from ratekeeper_server.rpc.listener import BULKY, Connection, Listener

log = logging.getLogger(__name__)

MAX_FRAME: Final = 1 << 20

_HELLO, _DISCONNECT, _NOTIFY = 1, 2, 3
_AGENT_HELLO, _AGENT_DISCONNECT, _ACK = b"\x65", b"\x66", b"\x67"
_FIN: Final = b"\0\0\0\1"
# The types from 2 to 5 are numbers.
_NULL, _BOOL, _IPV4, _IPV6, _STRING, _BINARY = 0, 1, 6, 7, 8, 9
_SET_IN_TRANSACTION: Final = b"\x01\x03\x02"  # These say set-var, three arguments, and the scope.

type Arguments = list[tuple[bytes, bytes]]
"""A message's named values, each as text."""
type LogLine = bytes


def varint(number: int) -> bytes:
    if number < 240:
        return b"%c" % number
    encoded, number = [number & 15 | 240], (number - 240) >> 4
    while number >= 128:
        encoded.append(number & 127 | 128)
        number = (number - 128) >> 7
    return bytes([*encoded, number])


def read_varint(data: bytes, at: int) -> tuple[int, int]:
    """Return a number and where it ends. Each reader raises IndexError or ValueError."""
    number = data[at]
    if number < 240:
        return number, at + 1
    for shift in range(4, 68, 7):
        at += 1
        number += data[at] << shift
        if data[at] < 128:
            return number, at + 1
    raise ValueError("a number is too long")


def read_text(data: bytes, at: int) -> tuple[bytes, int]:
    length = data[at]
    if length < 240:
        at += 1
    else:
        length, at = read_varint(data, at)
    if at + length > len(data):
        raise ValueError("a string runs past its frame")
    return data[at : at + length], at + length


def _read_pair(data: bytes, at: int, pairs: Arguments) -> int:
    name, at = read_text(data, at)
    head = data[at]
    kind, at = head & 15, at + 1
    if kind in (_STRING, _BINARY):
        value, at = read_text(data, at)
    elif kind in (_IPV4, _IPV6):
        family, end = (socket.AF_INET, at + 4) if kind == _IPV4 else (socket.AF_INET6, at + 16)
        value, at = socket.inet_ntop(family, data[at:end]).encode(), end
    elif kind == _NULL:
        return at
    elif kind == _BOOL:
        value = b"true" if head & 16 else b"false"
    elif kind < _IPV4:
        number, at = read_varint(data, at)
        value = b"%d" % number
    else:
        raise ValueError("a value has an unknown type")
    pairs.append((name, value))
    return at


def text(value: bytes) -> bytes:
    return varint(len(value)) + value


def typed(value: bytes | int) -> bytes:
    return b"\x03" + varint(value) if isinstance(value, int) else b"\x08" + text(value)


@cache
def _setting(name: str) -> bytes:
    return _SET_IN_TRANSACTION + text(name.encode())


class Notice:
    """One message from HAProxy, which waits for variables in return."""

    __slots__ = ("_connection", "_ids", "arguments", "name")

    def __init__(self, connection: _Connection, ids: bytes) -> None:
        self._connection, self._ids = connection, ids
        self.name = b""
        self.arguments: Arguments = []

    def answer(self, variables: Iterable[tuple[str, bytes | int]]) -> bool:
        """Returns whether HAProxy was still there."""
        actions = b"".join([_setting(name) + typed(value) for name, value in variables])
        return self._connection.acknowledge(self._ids + actions)


class _Connection(Connection):
    def __init__(self, server: SpopServer) -> None:
        super().__init__(server)
        self._handle = server.handle
        self._unread = bytearray()
        self._open = 0
        self._is_draining = False
        self._is_log: bool | None = None  # The first byte decides.

    @property
    def is_busy(self) -> bool:
        return bool(self._open or self._is_log)

    def data_received(self, data: bytes) -> None:
        if self._is_log is None:
            # A syslog line begins with its priority in angle brackets. No frame is that long.
            self._is_log = data.startswith(b"<")
        if self._is_log:
            self._read_lines(data)
        else:
            self._read_frames(data)
        if self._unread or self.held:
            self.hold(len(self._unread))
        if len(self._unread) > BULKY:
            self.wait_for_turn()

    def _read_lines(self, data: bytes) -> None:
        self.has_called = True
        *lines, unfinished = data.split(b"\n")
        if lines:
            lines[0] = bytes(self._unread) + lines[0]
            self._unread.clear()
        self._unread += unfinished
        for line in lines:
            self._handle(line)
        if len(self._unread) > MAX_FRAME:
            self.abort()

    def _read_frames(self, data: bytes) -> None:
        unread = self._unread
        unread += data
        while len(unread) >= 4 and not self.transport.is_closing():
            end = 4 + int.from_bytes(unread[:4])
            if end > MAX_FRAME:
                return self._disconnect(3, b"frame is too big")
            if end > len(unread):
                break
            frame = bytes(unread[4:end])
            del unread[:end]
            try:
                notice = self._read(frame)
            except IndexError, ValueError:
                return self._disconnect(4, b"invalid frame received")
            if notice:
                self._open += 1
                self.has_called = True
                try:
                    self._handle(notice)
                except Exception:
                    log.exception("an SPOE handler failed")
                    notice.answer(())

    def _read(self, frame: bytes) -> Notice | None:
        # This skips the ids of the stream and the frame.
        at = read_varint(frame, read_varint(frame, 5)[1])[1]
        if frame[0] == _NOTIFY:
            notice = Notice(self, frame[5:at])
            while at < len(frame):
                notice.name, at = read_text(frame, at)
                at += 1  # This byte has the number of arguments.
                for _ in range(frame[at - 1]):
                    at = _read_pair(frame, at, notice.arguments)
            return notice
        if frame[0] == _HELLO:
            offer: Arguments = []
            while at < len(frame):
                at = _read_pair(frame, at, offer)
            size = min(int(dict(offer).get(b"max-frame-size", b"")), MAX_FRAME - 4)
            self._send_pairs(
                _AGENT_HELLO,
                {b"version": b"2.0", b"max-frame-size": size, b"capabilities": b"pipelining"},
            )
        elif frame[0] == _DISCONNECT:
            self._disconnect(0, b"normal")
        return None

    def _send(self, kind: bytes, content: bytes) -> None:
        self.transport.write(b"%b%b%b%b" % ((5 + len(content)).to_bytes(4), kind, _FIN, content))

    def _send_pairs(self, kind: bytes, pairs: dict[bytes, bytes | int]) -> None:
        self._send(
            kind, b"\0\0" + b"".join(text(name) + typed(value) for name, value in pairs.items())
        )

    def _disconnect(self, code: int, message: bytes) -> None:
        if not self.transport.is_closing():
            self._send_pairs(_AGENT_DISCONNECT, {b"status-code": code, b"message": message})
            self.transport.close()

    def acknowledge(self, content: bytes) -> bool:
        if self.transport.is_closing():
            return False
        self._send(_ACK, content)
        self._open -= 1
        if self._is_draining:
            self.drain()
        return True

    def drain(self) -> None:
        self._is_draining = True
        if self._is_log:
            # HAProxy closes in turn, and the lines that it has sent by then are still read.
            self.transport.write_eof()
        elif not self._open:
            self._disconnect(0, b"normal")


class SpopServer(Listener[_Connection]):
    """Serves HAProxy's messages on one port."""

    def __init__(self, handle: Callable[[Notice | LogLine], object]) -> None:
        super().__init__(lambda: _Connection(self))
        self.handle = handle
