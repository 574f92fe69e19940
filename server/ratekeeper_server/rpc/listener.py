"""What the servers share: accepting connections, bounding what they hold, and ending them."""

import asyncio
import random
import socket
import ssl
from collections import deque
from collections.abc import Callable
from operator import attrgetter
from typing import Any, Final, Generic, TypeVar, cast

MAX_CONNECTIONS: Final = 10_000
MAX_HELD: Final = 64 << 20  # unfinished input and unread replies, over all callers of a port
BULKY: Final = 32 << 10  # callers with more unfinished input take turns
HANDSHAKE_SECONDS: Final = 10
AGE_GRACE_SECONDS: Final = 60


class Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, listener: "Listener[Any]") -> None:
        self._listener = listener
        self._ageing: asyncio.TimerHandle | None = None
        self.has_called = False
        self.held = 0
        self.is_deaf = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        listener = self._listener
        if len(listener.connections) >= MAX_CONNECTIONS:
            silent = (each for each in listener.connections if not each.has_called)
            next(silent, next(iter(listener.connections))).abort()
        listener.connections[self] = None
        if listener.max_age:
            # Spread out, so that connections made together do not all return together.
            age = listener.max_age * random.uniform(0.9, 1.1)
            self._ageing = listener.loop.call_later(age, self._grow_old)

    def _grow_old(self) -> None:
        self._ageing = self._listener.loop.call_later(AGE_GRACE_SECONDS, self.abort)
        self.retire()

    def connection_lost(self, error: Exception | None) -> None:
        self._listener.connections.pop(self, None)
        self._listener.held -= self.held
        self.held = 0
        if self._ageing:
            self._ageing.cancel()

    def hold(self, size: int) -> None:
        """State how much memory this caller is tying up. Past the budget, the greediest goes."""
        listener = self._listener
        if self in listener.connections:
            listener.held += size - self.held
            self.held = size
            while listener.held > MAX_HELD:
                max(listener.connections, key=attrgetter("held")).abort()

    def wait_for_turn(self) -> None:
        """Reading many large messages in one turn of the loop would stall every other caller."""
        listener = self._listener
        if not self.transport.is_closing():
            self.transport.pause_reading()
            if not listener.bulky:
                listener.loop.call_soon(listener.give_turn)
            listener.bulky.append(self)

    # A caller that does not read its replies gets no more work done.
    def pause_writing(self) -> None:
        self.is_deaf = True
        self.transport.pause_reading()

    def resume_writing(self) -> None:
        self.is_deaf = False
        self.transport.resume_reading()

    def retire(self) -> None:
        """Ask the caller to use a new connection, without failing a call."""
        self.drain()

    def drain(self) -> None:
        """Finish the open calls, and then close."""
        raise NotImplementedError

    def abort(self) -> None:
        self.transport.abort()
        self.connection_lost(None)


C = TypeVar("C", bound=Connection)


class Listener(Generic[C]):
    def __init__(self, new_connection: Callable[[], C], max_age: float = 0) -> None:
        self.connections: dict[C, None] = {}  # oldest first
        self.held = 0
        self.loop = asyncio.get_running_loop()
        self.max_age = max_age
        self._new_connection = new_connection
        self.bulky: deque[Connection] = deque()
        self._server: asyncio.Server | None = None

    def give_turn(self) -> None:
        connection = self.bulky.popleft()
        if not (connection.is_deaf or connection.transport.is_closing()):
            connection.transport.resume_reading()
        if self.bulky:
            self.loop.call_soon(self.give_turn)

    async def start(self, bound: socket.socket, tls: ssl.SSLContext | None = None) -> None:
        self._server = await self.loop.create_server(
            self._new_connection,
            sock=bound,
            backlog=1024,
            ssl=tls,
            ssl_handshake_timeout=HANDSHAKE_SECONDS if tls else None,
        )

    async def stop(self, grace: float) -> None:
        """Stop listening, and give open calls `grace` seconds to end."""
        if self._server:
            self._server.close()
        give_up_at = self.loop.time() + grace
        asked: set[C] = set()
        while True:
            await asyncio.sleep(0.01)  # some may have been accepted, and not yet made
            if not self.connections or self.loop.time() > give_up_at:
                break
            for connection in self.connections.keys() - asked:
                asked.add(connection)
                connection.drain()
        for connection in list(self.connections):
            connection.abort()
