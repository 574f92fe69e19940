"""Script calls on an open connection, answered by callback.

redis-py's streams would cost each round trip a task switch and a timer, a third of a lone call's
time. So it opens the connection, and this takes the socket over.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Container
from itertools import starmap
from typing import Final, NamedTuple, cast

import hiredis

from ratekeeper_server.store.script import SOURCE, Command

_pack: Final = cast(Callable[[Command], bytes], hiredis.pack_command)


class StoreError(Exception):
    """Redis did not answer, or answered with an error."""


class Redirection(NamedTuple):
    """Redis's word that a call did not run, and may be sent again."""

    kind: str  # It is MOVED, ASK, TRYAGAIN, CROSSSLOT or RECONNECT.
    host: str = ""  # It is empty for the same host.
    port: int = 0


type Reply = bytes | Redirection

_ASKING: Final = _pack((b"ASKING",))
_IGNORED: Final = -1


def is_cross_slot(error: str) -> bool:
    """Return whether an error is about keys in several slots. Proxies put ERR before the code."""
    return "CROSSSLOT" in error.split(" ", 2)[:2]


class Link(asyncio.Protocol):
    """Never sends a call twice, unless Redis says that it did not run. Any failure ends it."""

    def __init__(
        self, transport: asyncio.Transport, on_replies: Callable[[list[Reply]], None]
    ) -> None:
        self.ended: asyncio.Future[StoreError] = asyncio.get_running_loop().create_future()
        self._transport = transport
        self._on_replies = on_replies
        self._reader = hiredis.Reader()
        self._commands: list[Command] = []
        self._asking: Container[int] = ()
        self._replies: list[Reply] = []
        self._awaited: deque[int] = deque()
        self._retirement: StoreError | None = None
        transport.set_protocol(self)

    def send(self, commands: list[Command], asking: Container[int] = ()) -> None:
        """Start a round trip. The last must be over. `asking` has the calls that follow an ASK."""
        self._commands, self._asking = commands, asking
        self._replies = [b""] * len(commands)
        if not self._transport.is_closing():
            self._transport.write(b"".join(starmap(self._encode, enumerate(commands))))

    def _encode(self, index: int, command: Command) -> bytes:
        if index in self._asking:
            self._awaited += _IGNORED, index
            return _ASKING + _pack(command)
        self._awaited.append(index)
        return _pack(command)

    def data_received(self, data: bytes) -> None:
        self._reader.feed(data)
        try:
            while (reply := self._reader.gets()) is not False:
                index = self._awaited.popleft()
                if type(reply) is not bytes:
                    self._read_error(index, str(reply))
                elif index != _IGNORED:
                    self._replies[index] = reply
        except hiredis.ProtocolError, IndexError, ValueError:
            return self.end(StoreError("the reply made no sense"))
        except StoreError as error:
            return self.end(error)
        if self._replies and not self._awaited:
            replies, self._replies = self._replies, []
            if self._retirement:
                self.end(self._retirement)
            self._on_replies(replies)

    def _read_error(self, index: int, error: str) -> None:
        kind = error.partition(" ")[0]
        if kind == "NOSCRIPT":
            # EVAL caches the script, and cannot lose a race with another flush.
            whole = (b"EVAL", SOURCE, *self._commands[index][2:])
            self._transport.write(self._encode(index, whole))
        elif kind in ("MOVED", "ASK"):
            host, _, port = error.rpartition(" ")[2].rpartition(":")
            self._replies[index] = Redirection(kind, host, int(port))
        elif kind == "TRYAGAIN":
            self._replies[index] = Redirection(kind)
        elif kind in ("READONLY", "NOAUTH") or is_cross_slot(error):
            # A new connection may reach the new primary, bring a new token, or find the shards.
            self._replies[index] = Redirection("CROSSSLOT" if is_cross_slot(error) else "RECONNECT")
            self.retire(StoreError(error))
        else:
            raise StoreError(error)

    def connection_lost(self, error: Exception | None) -> None:
        self.end(StoreError(error or "the connection was closed"))

    def retire(self, error: StoreError) -> None:
        """End the link once no round trip is in flight, so that no call is left in doubt."""
        self._retirement = error
        if not self._replies:
            self.end(error)

    def end(self, error: StoreError) -> None:
        self._transport.abort()
        if not self.ended.done():
            self.ended.set_result(error)
