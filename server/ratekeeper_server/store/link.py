"""Script calls on an open connection, answered by callback.

redis-py's streams would cost each round trip a task switch and a timer, a third of a lone call's
time. So it opens the connection, and this takes the socket over.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Final, cast

import hiredis

from ratekeeper_server.store.script import SOURCE, Command

_pack: Final = cast(Callable[[Command], bytes], hiredis.pack_command)


class StoreError(Exception):
    """Redis did not answer, or answered with an error."""


class NotRun(StoreError):
    """Nothing of the round has run, so it may be sent elsewhere."""


class Link(asyncio.Protocol):
    """Never sends a call twice, unless Redis says that it did not run. Any failure ends it."""

    def __init__(
        self, transport: asyncio.Transport, on_replies: Callable[[list[bytes]], None]
    ) -> None:
        self.ended: asyncio.Future[StoreError] = asyncio.get_running_loop().create_future()
        self._transport = transport
        self._on_replies = on_replies
        self._reader = hiredis.Reader()
        self._commands: list[Command] = []
        self._replies: list[bytes] = []
        self._awaited: deque[int] = deque()
        transport.set_protocol(self)

    def send(self, commands: list[Command]) -> None:
        """Start a round trip. The last one must be over."""
        self._commands = commands
        self._replies = [b""] * len(commands)
        self._awaited.extend(range(len(commands)))
        if not self._transport.is_closing():
            self._transport.write(b"".join(map(_pack, commands)))

    def data_received(self, data: bytes) -> None:
        self._reader.feed(data)
        try:
            while (reply := self._reader.gets()) is not False:
                index = self._awaited.popleft()
                if type(reply) is bytes:
                    self._replies[index] = reply
                elif str(reply).startswith("NOSCRIPT"):
                    # EVAL caches the script, and cannot lose a race with another flush.
                    self._awaited.append(index)
                    self._transport.write(_pack((b"EVAL", SOURCE, *self._commands[index][2:])))
                elif index == 0 and str(reply).startswith("MOVED"):  # and so have the rest
                    return self.end(NotRun(reply))
                else:
                    return self.end(StoreError(reply))
        except (hiredis.ProtocolError, IndexError):
            return self.end(StoreError("the reply made no sense"))
        if self._replies and not self._awaited:
            replies, self._replies = self._replies, []
            self._on_replies(replies)

    def connection_lost(self, error: Exception | None) -> None:
        self.end(StoreError(error or "the connection was closed"))

    def end(self, error: StoreError) -> None:
        self._transport.abort()
        if not self.ended.done():
            self.ended.set_result(error)
